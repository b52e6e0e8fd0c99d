use crate::error::{Error, Result};

/// The largest header that is read. The largest vocabularies in use take about 16 MiB.
const MAX_HEADER_BYTES: u64 = 256 << 20;

/// Bounds-checked reads from the start of a file.
#[derive(Clone, Debug)]
pub(crate) struct Cursor<'a> {
    bytes: &'a [u8],
    pub at: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8], at: usize) -> Self {
        Cursor { bytes, at }
    }

    /// Checks that `len` more bytes exist, so that a huge count is refused before anything loops over it.
    #[inline]
    pub fn require(&self, len: u64) -> Result<()> {
        let needed = len.saturating_add(self.at as u64);
        if needed > MAX_HEADER_BYTES.min(self.bytes.len() as u64) { Err(self.refusal(needed)) } else { Ok(()) }
    }

    #[cold]
    fn refusal(&self, needed: u64) -> Error {
        if needed <= MAX_HEADER_BYTES {
            return Error::Truncated { needed, found: self.bytes.len() as u64 };
        }
        let limit = MAX_HEADER_BYTES >> 20;
        Error::Malformed(format!("a length near byte {} passes the header limit of {limit} MiB", self.at))
    }

    #[inline]
    pub fn take(&mut self, len: u64) -> Result<&'a [u8]> {
        self.require(len)?;
        let start = self.at;
        self.at += len as usize;
        Ok(&self.bytes[start..self.at])
    }

    pub fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        bytes.copy_from_slice(self.take(N as u64)?);
        Ok(bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.fixed().map(u32::from_le_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Result<u64> {
        self.fixed().map(u64::from_le_bytes)
    }

    #[inline]
    pub fn string(&mut self) -> Result<&'a [u8]> {
        let len = self.u64()?;
        self.take(len)
    }
}
