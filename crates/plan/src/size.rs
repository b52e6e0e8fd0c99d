//! Sizes as people write them.

const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

/// Reads `8GiB`, `8 GB`, `8g`, `1.5 gib` or a number of bytes. Memory is sold in powers of two, so GB means GiB.
pub fn parse(text: &str) -> Result<u64, String> {
    let lower = text.trim().to_lowercase();
    let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
    let prefix = unit.strip_suffix("ib").filter(|prefix| !prefix.is_empty()).or(unit.strip_suffix('b')).unwrap_or(unit);
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix);
    let bytes = number.trim().parse::<f64>().ok().zip(power).map(|(number, power)| number * 1024f64.powi(power as i32));
    let bytes = bytes.filter(|bytes| (0.0..=2f64.powi(52)).contains(bytes));
    bytes
        .map(|bytes| bytes as u64)
        .ok_or_else(|| format!("{text:?} is not a size; write one like 8GiB, 1.5GiB or 512MiB"))
}

/// Three significant digits, for reading.
pub fn show(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() as usize / 10).min(UNITS.len() - 1);
    let number = bytes as f64 / 1024f64.powi(power as i32);
    let decimals = if power == 0 || number >= 100.0 {
        0
    } else if number >= 10.0 {
        1
    } else {
        2
    };
    format!("{number:.decimals$} {}", UNITS[power])
}

/// In the largest unit that loses nothing, for files.
pub fn exact(bytes: u64) -> String {
    let power = if bytes == 0 { 0 } else { (bytes.trailing_zeros() as usize / 10).min(UNITS.len() - 1) };
    format!("{}{}", bytes >> (10 * power), UNITS[power])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_meant() {
        for text in ["8GiB", "8 GB", "8gb", " 8g ", "8192MiB", "8589934592", "8.0\u{a0}GiB"] {
            assert_eq!(parse(text), Ok(8 << 30), "{text}");
        }
        for text in ["", "GiB", "-1GiB", "8,5GB", "8 gigs", "nan", "9999999TiB", "8ib"] {
            assert!(parse(text).is_err(), "{text}");
        }
        for bytes in [0, 1, 1025, 48 << 20, 3 << 30] {
            assert_eq!(parse(&exact(bytes)), Ok(bytes));
        }
        assert_eq!([show(1536), show(20 << 30), show(700 << 20)], ["1.50 KiB", "20.0 GiB", "700 MiB"]);
    }
}
