//! Cuts text at the first stop string, holding back whatever may be the start of one.

use std::ops::Range;

#[derive(Default)]
pub(super) struct Stops {
    stops: Vec<String>,
    held: String,
    /// Where `held` has the names of control tokens, which a stop string may match and a reader never sees.
    hidden: Vec<Range<usize>>,
    /// The one that has appeared. Neither it nor anything after it is given out.
    pub found: Option<String>,
}

impl Stops {
    pub fn new(stops: &[String]) -> Stops {
        Stops { stops: stops.iter().filter(|stop| !stop.is_empty()).cloned().collect(), ..Stops::default() }
    }

    pub fn has(&self, text: &str) -> bool {
        self.stops.iter().any(|stop| stop == text)
    }

    /// Returns the text that is now certain, which may be none.
    pub fn push(&mut self, text: &str) -> String {
        if self.found.is_some() {
            return String::new();
        }
        self.held += text;
        let places = self.stops.iter().filter_map(|stop| self.held.find(stop).map(|at| (at + stop.len(), at, stop)));
        if let Some((_, start, stop)) = places.min() {
            self.found = Some(stop.clone());
            self.held.truncate(start);
            return self.finish();
        }
        let longest = self.stops.iter().map(String::len).max().unwrap_or(0);
        let starts_a_stop =
            |&at: &usize| self.held.get(at..).is_some_and(|end| self.stops.iter().any(|stop| stop.starts_with(end)));
        let mut candidates = self.held.len().saturating_sub(longest)..self.held.len();
        let certain = candidates.find(starts_a_stop).unwrap_or(self.held.len());
        self.release(certain)
    }

    /// A control token counts only for a stop string that spells it whole.
    pub fn push_control(&mut self, name: &str) -> String {
        if name.is_empty() || !self.stops.iter().any(|stop| stop.contains(name)) {
            return String::new();
        }
        self.hidden.push(self.held.len()..self.held.len() + name.len());
        self.push(name)
    }

    /// Returns all that was held back.
    pub fn finish(&mut self) -> String {
        self.release(self.held.len())
    }

    fn release(&mut self, len: usize) -> String {
        let is_shown = |(at, _): &(usize, char)| !self.hidden.iter().any(|range| range.contains(at));
        let shown = self.held[..len].char_indices().filter(is_shown).map(|(_, character)| character).collect();
        self.held.drain(..len);
        self.hidden.retain(|range| range.end > len);
        self.hidden.iter_mut().for_each(|range| *range = range.start.saturating_sub(len)..range.end - len);
        shown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A piece that starts with `<` is a control token.
    fn stream(pieces: &[&str], stops: &[&str]) -> (String, bool) {
        let mut stream = Stops::new(&Vec::from_iter(stops.iter().map(|&stop| stop.into())));
        let push = |piece: &&str| if piece.starts_with('<') { stream.push_control(piece) } else { stream.push(piece) };
        let mut out = Vec::from_iter(pieces.iter().map(push));
        out.push(stream.finish());
        (out.join("|"), stream.found.is_some())
    }

    #[test]
    fn text_before_a_stop_is_kept_and_a_false_start_is_released() {
        assert_eq!(stream(&["one E", "N", "D two"], &["END"]), ("one |||".into(), true));
        assert_eq!(stream(&["one E", "x", "EN"], &["END", ""]), ("one |Ex||EN".into(), false));
    }

    #[test]
    fn a_control_token_is_matched_by_name_and_never_shown() {
        assert_eq!(stream(&["a\n", "<turn>", "user"], &["\n<turn>user"]), ("a|||".into(), true));
        assert_eq!(stream(&["a\n", "<turn>", "model"], &["\n<turn>user"]), ("a||\nmodel|".into(), false));
        assert_eq!(stream(&["a", "<turn>", "b"], &["turn"]), ("a||b|".into(), false));
    }
}
