//! Durations and sizes as people write them.

use std::time::Duration;

/// Splits `1.5h30m` into `(1.5, "h"), (30, "m")`.
fn terms(text: &str) -> Option<Vec<(f64, &str)>> {
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut terms = Vec::new();
    let mut rest = text.trim();
    while !rest.is_empty() {
        let (number, after) = rest.split_at(rest.find(|c| !is_numeric(c)).unwrap_or(rest.len()));
        let (unit, after) = after.split_at(after.find(is_numeric).unwrap_or(after.len()));
        terms.push((number.parse().ok()?, unit.trim()));
        rest = after;
    }
    (!terms.is_empty()).then_some(terms)
}

/// Reads `500ms`, `2s`, `1.5m` or `1h30m`. A bare number is seconds, as in torchrun's flags.
pub fn duration(text: &str) -> Result<Duration, String> {
    const SECONDS_MAX: f64 = 366.0 * 86_400.0;
    let seconds = terms(text).and_then(|terms| {
        let alone = terms.len() == 1;
        let scale = |unit| match unit {
            "ms" => Some(0.001),
            "" if alone => Some(1.0),
            "s" | "sec" => Some(1.0),
            "m" | "min" => Some(60.0),
            "h" => Some(3600.0),
            "d" => Some(86_400.0),
            _ => None,
        };
        terms.iter().map(|&(number, unit)| Some(number * scale(unit)?)).sum::<Option<f64>>()
    });
    match seconds {
        Some(seconds) if seconds <= SECONDS_MAX => Ok(Duration::from_secs_f64(seconds)),
        Some(_) => Err("the longest duration is a year".into()),
        None => Err("write a duration such as 500ms, 2s, 10m or 1h30m".into()),
    }
}

/// Reads `4096`, `64MB` or `1.5Gi` as bytes.
pub fn size(text: &str) -> Result<u64, String> {
    let bytes = terms(text).and_then(|terms| {
        let [(number, unit)] = terms[..] else { return None };
        let unit = unit.to_ascii_lowercase();
        let unit = unit.strip_suffix('b').unwrap_or(&unit);
        let (prefix, base) =
            unit.strip_suffix('i').map_or((unit, 1000f64), |prefix| (prefix, 1024f64));
        let power = (0..).zip(["", "k", "m", "g", "t"]).find(|(_, known)| *known == prefix)?.0;
        Some((number * base.powi(power)) as u64)
    });
    bytes.ok_or_else(|| "write a size such as 64MB or 1GiB".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations() {
        let good = [
            ("2s", 2000),
            ("500ms", 500),
            ("1.5", 1500),
            ("1h30m", 5_400_000),
            (" 2 min ", 120_000),
            ("0", 0),
        ];
        for (text, ms) in good {
            assert_eq!(duration(text), Ok(Duration::from_millis(ms)), "{text}");
        }
        for text in
            ["", "soon", "-1s", "2x", "1h30", "1.2.3s", "nan", "1e9", "99999999999999999999d"]
        {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes() {
        for (text, bytes) in
            [("4096", 4096), ("64MB", 64_000_000), ("1.5Ki", 1536), ("1 GiB", 1 << 30)]
        {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
        for text in ["", "big", "-1", "1GB2MB", "1X"] {
            assert!(size(text).is_err(), "{text}");
        }
    }
}
