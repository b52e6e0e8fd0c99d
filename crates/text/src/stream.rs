/// Turns tokens' bytes into text as they come, holding back an unfinished character.
#[derive(Default)]
pub struct Utf8Stream {
    unfinished: Vec<u8>,
}

impl Utf8Stream {
    /// Returns the text that is now certain, which may be none.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.unfinished.extend(bytes);
        let tail = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_continue = std::str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        self.take(self.unfinished.len() - if may_continue { tail.len() } else { 0 })
    }

    pub fn is_inside_a_character(&self) -> bool {
        !self.unfinished.is_empty()
    }

    /// Returns all that was held back.
    pub fn finish(&mut self) -> String {
        self.take(self.unfinished.len())
    }

    fn take(&mut self, len: usize) -> String {
        String::from_utf8_lossy(self.unfinished.drain(..len).as_slice()).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stream(pieces: &[&[u8]]) -> Vec<String> {
        let mut stream = Utf8Stream::default();
        let mut out: Vec<_> = pieces.iter().map(|piece| stream.push(piece)).collect();
        out.push(stream.finish());
        out
    }

    #[test]
    fn a_character_waits_for_its_last_byte() {
        assert_eq!(stream(&[b"a\xf0\x9f", b"\x99", b"\x82b"]), ["a", "", "🙂b", ""]);
        assert_eq!(stream(&[b"\xff", b"\xe4\xb8"]), ["\u{fffd}", "", "\u{fffd}"]);
    }

    #[test]
    fn the_way_bytes_are_cut_changes_nothing() {
        let mut rng = fastrand::Rng::with_seed(3);
        let parts: [&[u8]; 5] = [b"a", "é".as_bytes(), "🙂".as_bytes(), b"\xf0\x9f", b"\x80"];
        for _ in 0..5000 {
            let bytes = (0..rng.usize(0..12)).map(|_| parts[rng.usize(..parts.len())]).collect::<Vec<_>>().concat();
            let pieces = Vec::from_iter(bytes.chunks(rng.usize(1..4)));
            assert_eq!(stream(&pieces).concat(), String::from_utf8_lossy(&bytes));
        }
    }
}
