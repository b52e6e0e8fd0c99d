use std::io::{self, Write};

use crate::Format;
use crate::header::DEFAULT_ALIGNMENT;
use crate::value::kind;

/// A metadata value to write, in the widths that llama.cpp expects.
#[derive(Clone, Debug)]
pub enum Entry {
    Integer(u32),
    Float(f32),
    Bool(bool),
    String(String),
    Integers(Vec<i32>),
    Floats(Vec<f32>),
    Strings(Vec<String>),
}

/// Collects a header, then streams the tensors after it.
#[derive(Default)]
pub struct Writer {
    metadata: Vec<(String, Entry)>,
    tensors: Vec<(String, Vec<usize>, Format)>,
}

impl Writer {
    /// Sets a key, replacing any earlier value.
    pub fn set(&mut self, key: impl Into<String>, entry: Entry) {
        let key = key.into();
        self.metadata.retain(|(other, _)| *other != key);
        self.metadata.push((key, entry));
    }

    /// Declares the next tensor; `shape` starts with the row length.
    pub fn declare(&mut self, name: impl Into<String>, shape: &[usize], format: Format) {
        self.tensors.push((name.into(), shape.to_vec(), format));
    }

    /// The bytes that come before the first tensor, and the length of the whole file.
    pub fn header(&self) -> (Vec<u8>, u64) {
        let mut out = b"GGUF".to_vec();
        out.extend(3u32.to_le_bytes());
        push_len(&mut out, self.tensors.len());
        push_len(&mut out, self.metadata.len());
        for (key, entry) in &self.metadata {
            push_string(&mut out, key);
            push_entry(&mut out, entry);
        }
        let mut offset = 0;
        for (name, shape, format) in &self.tensors {
            push_string(&mut out, name);
            out.extend((shape.len() as u32).to_le_bytes());
            shape.iter().for_each(|&size| push_len(&mut out, size));
            out.extend((*format as u32).to_le_bytes());
            push_len(&mut out, offset);
            offset += format.bytes(shape.iter().product()).next_multiple_of(DEFAULT_ALIGNMENT);
        }
        out.resize(out.len().next_multiple_of(DEFAULT_ALIGNMENT), 0);
        let file_bytes = (out.len() + offset) as u64;
        (out, file_bytes)
    }

    /// Writes the file. `data(index, out)` writes exactly the bytes of the tensor declared at `index`.
    pub fn write<W: Write>(
        &self,
        out: &mut W,
        mut data: impl FnMut(usize, &mut W) -> io::Result<()>,
    ) -> io::Result<()> {
        out.write_all(&self.header().0)?;
        for (index, (_, shape, format)) in self.tensors.iter().enumerate() {
            data(index, out)?;
            let bytes = format.bytes(shape.iter().product());
            out.write_all(&[0; DEFAULT_ALIGNMENT][..bytes.next_multiple_of(DEFAULT_ALIGNMENT) - bytes])?;
        }
        Ok(())
    }
}

fn push_len(out: &mut Vec<u8>, len: usize) {
    out.extend((len as u64).to_le_bytes());
}

fn push_string(out: &mut Vec<u8>, text: &str) {
    push_len(out, text.len());
    out.extend(text.as_bytes());
}

fn push_entry(out: &mut Vec<u8>, entry: &Entry) {
    let (kind, len) = match entry {
        Entry::Integer(_) => (kind::U32, None),
        Entry::Float(_) => (kind::F32, None),
        Entry::Bool(_) => (kind::BOOL, None),
        Entry::String(_) => (kind::STRING, None),
        Entry::Integers(values) => (kind::I32, Some(values.len())),
        Entry::Floats(values) => (kind::F32, Some(values.len())),
        Entry::Strings(values) => (kind::STRING, Some(values.len())),
    };
    match len {
        None => out.extend(kind.to_le_bytes()),
        Some(len) => {
            out.extend([kind::ARRAY, kind].map(u32::to_le_bytes).as_flattened());
            push_len(out, len);
        }
    }
    match entry {
        Entry::Integer(value) => out.extend(value.to_le_bytes()),
        Entry::Float(value) => out.extend(value.to_le_bytes()),
        Entry::Bool(value) => out.push(u8::from(*value)),
        Entry::String(text) => push_string(out, text),
        Entry::Integers(values) => out.extend(values.iter().flat_map(|value| value.to_le_bytes())),
        Entry::Floats(values) => out.extend(values.iter().flat_map(|value| value.to_le_bytes())),
        Entry::Strings(texts) => texts.iter().for_each(|text| push_string(out, text)),
    }
}
