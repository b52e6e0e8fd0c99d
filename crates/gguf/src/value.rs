use crate::cursor::Cursor;
use crate::error::{Error, Result};

const MAX_NESTING: usize = 4;

/// GGUF's ids for the types of metadata values.
pub(crate) mod kind {
    pub const U8: u32 = 0;
    pub const I8: u32 = 1;
    pub const U16: u32 = 2;
    pub const I16: u32 = 3;
    pub const U32: u32 = 4;
    pub const I32: u32 = 5;
    pub const F32: u32 = 6;
    pub const BOOL: u32 = 7;
    pub const STRING: u32 = 8;
    pub const ARRAY: u32 = 9;
    pub const U64: u32 = 10;
    pub const I64: u32 = 11;
    pub const F64: u32 = 12;
}

/// A metadata value, borrowed from the file. Widths are erased, because writers disagree about them.
#[derive(Clone, Debug)]
pub enum Value<'a> {
    Integer(i128),
    Float(f64),
    Bool(bool),
    /// Not always UTF-8: some vocabularies hold raw bytes.
    String(&'a [u8]),
    Array(Array<'a>),
}

/// Iterates over an array's elements in place.
#[derive(Clone, Debug)]
pub struct Array<'a> {
    cursor: Cursor<'a>,
    kind: u32,
    remaining: usize,
}

impl<'a> Value<'a> {
    /// Reads a value and moves past it, checking every element of an array.
    pub(crate) fn read(cursor: &mut Cursor<'a>, kind: u32, depth: usize) -> Result<Self> {
        let value = Value::peek(cursor, kind)?;
        if let Value::Array(array) = &value {
            if depth == MAX_NESTING {
                return Err(Error::Malformed(format!("metadata arrays are nested more than {MAX_NESTING} deep")));
            }
            match array.kind {
                kind::STRING => (0..array.remaining).try_for_each(|_| cursor.string().map(drop))?,
                kind::ARRAY => {
                    for _ in 0..array.remaining {
                        Value::read(cursor, array.kind, depth + 1)?;
                    }
                }
                kind => cursor.at += array.remaining * least_bytes(kind)? as usize,
            }
        }
        Ok(value)
    }

    /// Reads a value, but stops before an array's elements.
    pub(crate) fn peek(cursor: &mut Cursor<'a>, kind: u32) -> Result<Self> {
        Ok(match kind {
            kind::U8 => Value::Integer(u8::from_le_bytes(cursor.fixed()?).into()),
            kind::I8 => Value::Integer(i8::from_le_bytes(cursor.fixed()?).into()),
            kind::U16 => Value::Integer(u16::from_le_bytes(cursor.fixed()?).into()),
            kind::I16 => Value::Integer(i16::from_le_bytes(cursor.fixed()?).into()),
            kind::U32 => Value::Integer(cursor.u32()?.into()),
            kind::I32 => Value::Integer(i32::from_le_bytes(cursor.fixed()?).into()),
            kind::U64 => Value::Integer(cursor.u64()?.into()),
            kind::I64 => Value::Integer(i64::from_le_bytes(cursor.fixed()?).into()),
            kind::F32 => Value::Float(f32::from_le_bytes(cursor.fixed()?).into()),
            kind::F64 => Value::Float(f64::from_le_bytes(cursor.fixed()?)),
            kind::BOOL => Value::Bool(cursor.fixed()? != [0]),
            kind::STRING => Value::String(cursor.string()?),
            kind::ARRAY => {
                let (kind, len) = (cursor.u32()?, cursor.u64()?);
                cursor.require(len.saturating_mul(least_bytes(kind)?))?;
                Value::Array(Array { cursor: cursor.clone(), kind, remaining: len as usize })
            }
            _ => return Err(unknown_kind(kind)),
        })
    }

    pub fn as_usize(&self) -> Option<usize> {
        match *self {
            Value::Integer(value) => value.try_into().ok(),
            _ => None,
        }
    }

    pub fn as_f32(&self) -> Option<f32> {
        match *self {
            Value::Float(value) => Some(value as f32),
            Value::Integer(value) => Some(value as f32),
            _ => None,
        }
    }

    pub fn as_bool(&self) -> Option<bool> {
        match *self {
            Value::Bool(value) => Some(value),
            Value::Integer(value @ 0..=1) => Some(value == 1),
            _ => None,
        }
    }

    pub fn as_bytes(&self) -> Option<&'a [u8]> {
        match *self {
            Value::String(bytes) => Some(bytes),
            _ => None,
        }
    }

    pub fn as_str(&self) -> Option<&'a str> {
        std::str::from_utf8(self.as_bytes()?).ok()
    }

    pub fn as_array(&self) -> Option<Array<'a>> {
        match self {
            Value::Array(array) => Some(array.clone()),
            _ => None,
        }
    }
}

fn least_bytes(kind: u32) -> Result<u64> {
    match kind {
        kind::U8 | kind::I8 | kind::BOOL => Ok(1),
        kind::U16 | kind::I16 => Ok(2),
        kind::U32 | kind::I32 | kind::F32 => Ok(4),
        kind::U64 | kind::I64 | kind::F64 | kind::STRING => Ok(8),
        kind::ARRAY => Ok(12),
        _ => Err(unknown_kind(kind)),
    }
}

fn unknown_kind(kind: u32) -> Error {
    Error::Malformed(format!("a metadata value has the unknown type {kind}"))
}

impl<'a> Iterator for Array<'a> {
    type Item = Value<'a>;

    fn next(&mut self) -> Option<Value<'a>> {
        self.remaining = self.remaining.checked_sub(1)?;
        // Opening the file checked every element, so this read succeeds.
        Value::read(&mut self.cursor, self.kind, 0).ok()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.remaining, Some(self.remaining))
    }
}

impl ExactSizeIterator for Array<'_> {}
