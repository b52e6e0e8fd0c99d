/// Turns tokens' bytes into text as they come, holding back an unfinished character and whatever may be the start of a
/// stop string. Joined, its pieces are the same however the bytes were cut.
pub struct TextStream {
    stops: Vec<String>,
    unfinished: Vec<u8>,
    held: String,
    stopped: bool,
}

impl TextStream {
    pub fn new(stops: &[String]) -> TextStream {
        let stops = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        TextStream { stops, unfinished: Vec::new(), held: String::new(), stopped: false }
    }

    /// Whether a stop string has appeared. Neither it nor anything after it is given out.
    pub fn stopped(&self) -> bool {
        self.stopped
    }

    /// Returns the text that is now certain, which may be none.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.unfinished.extend(bytes);
        let tail = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_continue = std::str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        self.settle(self.unfinished.len() - if may_continue { tail.len() } else { 0 });
        let longest = self.stops.iter().map(String::len).max().unwrap_or(0);
        let starts_a_stop =
            |&at: &usize| self.held.get(at..).is_some_and(|end| self.stops.iter().any(|stop| stop.starts_with(end)));
        let mut candidates = self.held.len().saturating_sub(longest)..self.held.len();
        let certain = candidates.find(starts_a_stop).filter(|_| !self.stopped).unwrap_or(self.held.len());
        self.held.drain(..certain).collect()
    }

    /// Returns all that was held back.
    pub fn finish(&mut self) -> String {
        self.settle(self.unfinished.len());
        std::mem::take(&mut self.held)
    }

    /// Moves bytes into the held text, and cuts that at the first stop string to be completed.
    fn settle(&mut self, len: usize) {
        let bytes: Vec<u8> = self.unfinished.drain(..len).collect();
        if self.stopped {
            return;
        }
        self.held += &String::from_utf8_lossy(&bytes);
        let found = self.stops.iter().filter_map(|stop| self.held.find(stop).map(|start| (start + stop.len(), start)));
        if let Some((_, start)) = found.min() {
            self.held.truncate(start);
            self.stopped = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stream(pieces: &[&[u8]], stops: &[&str]) -> (Vec<String>, bool) {
        let mut stream = TextStream::new(&stops.iter().map(|&stop| stop.into()).collect::<Vec<_>>());
        let mut out: Vec<_> = pieces.iter().map(|piece| stream.push(piece)).collect();
        out.push(stream.finish());
        (out, stream.stopped())
    }

    #[test]
    fn a_character_waits_for_its_last_byte() {
        assert_eq!(stream(&[b"a\xf0\x9f", b"\x99", b"\x82b"], &[]).0, ["a", "", "🙂b", ""]);
        assert_eq!(stream(&[b"\xff", b"\xe4\xb8"], &[]).0, ["\u{fffd}", "", "\u{fffd}"]);
    }

    #[test]
    fn text_before_a_stop_is_kept_and_a_false_start_is_released() {
        assert_eq!(
            stream(&[b"one E", b"N", b"D two"], &["END"]),
            (["one ", "", "", ""].map(String::from).into(), true)
        );
        assert_eq!(
            stream(&[b"one E", b"x", b"EN"], &["END", ""]),
            (["one ", "Ex", "", "EN"].map(String::from).into(), false)
        );
    }

    #[test]
    fn the_way_bytes_are_cut_changes_nothing() {
        let mut rng = fastrand::Rng::with_seed(3);
        let parts: [&[u8]; 7] = [b"a", b"b", b"c", "é".as_bytes(), "🙂".as_bytes(), b"\xf0\x9f", b"\x80"];
        for _ in 0..5000 {
            let bytes = (0..rng.usize(0..12)).map(|_| parts[rng.usize(..parts.len())]).collect::<Vec<_>>().concat();
            let stops: &[&str] = if rng.bool() { &["abca", "bc", "é🙂"] } else { &[] };
            let (whole, cut) =
                (stream(&[&bytes], stops), stream(&bytes.chunks(rng.usize(1..4)).collect::<Vec<_>>(), stops));
            assert_eq!((whole.0.concat(), whole.1), (cut.0.concat(), cut.1));
            assert!(whole.1 || whole.0.concat() == String::from_utf8_lossy(&bytes));
        }
    }
}
