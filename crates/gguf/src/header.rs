//! Parses and checks everything in a GGUF file that comes before the tensors' data.

use std::collections::HashMap;

use crate::cursor::Cursor;
use crate::error::{Error, Result};
use crate::{Format, Value, sniff};

const MAX_KEYS: u64 = 1 << 16;
const MAX_TENSORS: u64 = 1 << 16;
const MAX_NAME_BYTES: usize = 1024;
const MAX_DIMENSIONS: u32 = 4;
const MAX_ALIGNMENT: usize = 1 << 24;
pub(crate) const DEFAULT_ALIGNMENT: usize = 32;

/// A tensor whose shape fits its format and whose bytes lie inside the file.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub name: String,
    /// As GGUF stores it: the row length comes first.
    pub shape: Vec<usize>,
    pub format: Format,
    /// Which of the model's files holds it.
    pub shard: usize,
    /// From the start of that file.
    pub offset: u64,
    pub bytes: u64,
}

impl Tensor {
    pub fn columns(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    pub fn rows(&self) -> usize {
        self.shape.iter().skip(1).product()
    }

    pub fn values(&self) -> usize {
        self.columns() * self.rows()
    }

    pub fn row_bytes(&self) -> usize {
        self.format.bytes(self.columns())
    }

    /// A run of its values, as one row. Both ends are between blocks.
    pub fn part(&self, values: std::ops::Range<usize>) -> Tensor {
        let [skipped, bytes] = [values.start, values.len()].map(|count| self.format.bytes(count) as u64);
        Tensor { shape: vec![values.len()], offset: self.offset + skipped, bytes, ..self.clone() }
    }
}

/// Where a metadata value starts.
pub(crate) struct Key {
    pub name: String,
    pub kind: u32,
    pub at: usize,
}

pub(crate) struct Header {
    pub version: u32,
    pub keys: Vec<Key>,
    pub key_index: HashMap<String, usize>,
    pub tensors: Vec<Tensor>,
    pub tensor_index: HashMap<String, usize>,
}

impl Header {
    /// `bytes` is the start of a file that is `file_bytes` long.
    pub fn parse(bytes: &[u8], file_bytes: u64) -> Result<Header> {
        if bytes.is_empty() || !b"GGUF".starts_with(&bytes[..bytes.len().min(4)]) {
            return Err(Error::NotGguf(sniff::describe(bytes)));
        }
        let mut cursor = Cursor::new(bytes, 4);
        let version = cursor.u32()?;
        if (1..=3).contains(&version.swap_bytes()) {
            return Err(Error::NotGguf("it is a big-endian GGUF; download the usual little-endian version"));
        }
        if !(2..=3).contains(&version) {
            return Err(Error::Version(version));
        }
        let tensor_count = bounded(cursor.u64()?, MAX_TENSORS, "tensors")?;
        let key_count = bounded(cursor.u64()?, MAX_KEYS, "metadata keys")?;

        let mut alignment = DEFAULT_ALIGNMENT;
        let mut keys = Vec::new();
        for _ in 0..key_count {
            let key = Key { name: read_name(&mut cursor)?, kind: cursor.u32()?, at: cursor.at };
            let value = Value::read(&mut cursor, key.kind, 0)?;
            if key.name == "general.alignment" {
                alignment = (value.as_usize().filter(|n| n.is_power_of_two() && *n <= MAX_ALIGNMENT))
                    .ok_or_else(|| Error::Malformed("general.alignment is not a power of two up to 16 MiB".into()))?;
            }
            keys.push(key);
        }
        let mut tensors = (0..tensor_count).map(|_| read_tensor(&mut cursor)).collect::<Result<Vec<_>>>()?;
        locate(&mut tensors, cursor.at.next_multiple_of(alignment) as u64, alignment as u64, file_bytes)?;

        let key_index = index(keys.iter().map(|key| &key.name), "metadata key")?;
        let tensor_index = index(tensors.iter().map(|tensor| &tensor.name), "tensor")?;
        Ok(Header { version, keys, key_index, tensors, tensor_index })
    }
}

fn bounded(count: u64, limit: u64, what: &str) -> Result<u64> {
    if count > limit {
        return Err(Error::Malformed(format!("it claims {count} {what}, and the limit is {limit}")));
    }
    Ok(count)
}

fn read_name(cursor: &mut Cursor) -> Result<String> {
    match std::str::from_utf8(cursor.string()?) {
        Ok(name) if name.len() <= MAX_NAME_BYTES => Ok(name.to_owned()),
        _ => Err(Error::Malformed(format!(
            "the name that ends at byte {} is not UTF-8 of at most {MAX_NAME_BYTES} bytes",
            cursor.at
        ))),
    }
}

/// The returned offset is still relative to the start of the data.
fn read_tensor(cursor: &mut Cursor) -> Result<Tensor> {
    let name = read_name(cursor)?;
    let dimensions = cursor.u32()?;
    if dimensions > MAX_DIMENSIONS {
        return Err(Error::Malformed(format!("tensor {name:?} has {dimensions} dimensions")));
    }
    let sizes = (0..dimensions).map(|_| cursor.u64()).collect::<Result<Vec<_>>>()?;
    let (format_id, offset) = (cursor.u32()?, cursor.u64()?);
    let Some(format) = Format::from_id(format_id) else {
        return Err(Error::UnsupportedFormat { tensor: name, format: Format::foreign_name(format_id) });
    };
    // Bounded so that no later product of a size and a few bytes can overflow.
    let values = sizes.iter().try_fold(1u64, |product, &size| product.checked_mul(size));
    if !values.is_some_and(|values| (1..1 << 48).contains(&values)) {
        return Err(Error::Malformed(format!("tensor {name:?} has the impossible shape {sizes:?}")));
    }
    let mut tensor =
        Tensor { name, shape: sizes.iter().map(|&size| size as usize).collect(), format, shard: 0, offset, bytes: 0 };
    if !tensor.columns().is_multiple_of(format.block_len()) {
        let (name, columns) = (&tensor.name, tensor.columns());
        return Err(Error::Malformed(format!("rows of {columns} values in {name:?} are not whole {format} blocks")));
    }
    tensor.bytes = format.bytes(tensor.values()) as u64;
    Ok(tensor)
}

/// Makes offsets absolute, and checks that the tensors are aligned, apart and inside the file.
fn locate(tensors: &mut [Tensor], data_start: u64, alignment: u64, file_bytes: u64) -> Result<()> {
    let mut in_file_order: Vec<_> = tensors.iter_mut().collect();
    in_file_order.sort_by_key(|tensor| tensor.offset);
    let mut end = 0;
    for tensor in in_file_order {
        if !tensor.offset.is_multiple_of(alignment) || tensor.offset > 1 << 56 {
            return Err(Error::Malformed(format!("tensor {:?} has the bad offset {}", tensor.name, tensor.offset)));
        }
        tensor.offset += data_start;
        if tensor.offset < end {
            return Err(Error::Malformed(format!("tensor {:?} overlaps the one before it", tensor.name)));
        }
        end = tensor.offset + tensor.bytes;
    }
    if end > file_bytes {
        return Err(Error::Truncated { needed: end, found: file_bytes });
    }
    Ok(())
}

fn index<'a>(names: impl Iterator<Item = &'a String>, what: &str) -> Result<HashMap<String, usize>> {
    let mut index = HashMap::new();
    for (position, name) in names.enumerate() {
        if index.insert(name.clone(), position).is_some() {
            return Err(Error::Malformed(format!("{what} {name:?} appears twice")));
        }
    }
    Ok(index)
}
