//! Durations, sizes and amounts of resources as people write them.

use std::time::Duration;

use remuster_core::model::resources::{CPU, GPU, MEMORY, PODS, Resources};

use crate::wording::{closest, quoted};

pub(crate) const STORAGE: &str = "ephemeral-storage";
/// The largest amount is the same as in Kubernetes and YuniKorn.
const AMOUNT_MAX: u128 = i64::MAX as u128;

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

pub fn lease(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|&lease| lease >= Duration::from_secs(1))
        .ok_or_else(|| "the least is 1s".into())
}

pub fn positive_duration(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|&duration| duration >= Duration::from_millis(1))
        .ok_or_else(|| "write a duration above zero".into())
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
        Some(number * base.powi(power))
            .filter(|&bytes| bytes < AMOUNT_MAX as f64)
            .map(|bytes| bytes as u64)
    });
    bytes.ok_or_else(|| "write a size such as 64MB or 1GiB".into())
}

/// Reads `cpu=4,memory=8Gi,gpu=2`, in which the amounts are Kubernetes quantities.
pub fn resources(text: &str) -> Result<Resources, String> {
    let mut resources = Resources::default();
    for term in text.split(',').map(str::trim).filter(|term| !term.is_empty()) {
        let refuse = |hint: String| format!("in {}: {hint}", quoted(term));
        let (name, number) =
            term.split_once('=').ok_or_else(|| refuse("write NAME=AMOUNT, as in cpu=4".into()))?;
        // A node has capacity for a number of pods, though no pod asks for that resource.
        let name =
            if name.trim() == PODS { PODS } else { resource_name(name.trim()).map_err(refuse)? };
        let amount = amount(name, number.trim()).map_err(refuse)?;
        if resources.0.insert(name.to_owned(), amount).is_some() {
            return Err(format!("give {} only once", quoted(name)));
        }
    }
    if resources.is_empty() {
        Err("write a list such as cpu=4,memory=8Gi".into())
    } else {
        Ok(resources)
    }
}

/// Checks a resource's name. As in Kubernetes, all but a few names need a domain, which catches `cpus`.
pub fn resource_name(name: &str) -> Result<&str, String> {
    let is_plain = |part: &str| {
        (1..=253).contains(&part.len())
            && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    match (name, name.split_once('/')) {
        ("gpu", _) => Ok(GPU),
        (CPU | MEMORY | STORAGE, _) => Ok(name),
        (_, None) if name.starts_with("hugepages-") && is_plain(name) => Ok(name),
        (_, Some((domain, kind))) if is_plain(domain) && is_plain(kind) => Ok(name),
        _ => Err(match closest(name, [CPU, MEMORY, "gpu", STORAGE, "requests", "limits"]) {
            Some(meant) if meant != name => format!("did you mean `{meant}`?"),
            _ => "write cpu, memory, gpu, or a name with a domain such as example.com/fpga".into(),
        }),
    }
}

/// A quantity in the unit that [`Resources`] counts it in, rounded up as Kubernetes does.
pub fn amount(name: &str, text: &str) -> Result<u64, String> {
    let is_bytes = !name.contains('/') && name != CPU;
    let amount = match scaled(text, if name == CPU { 3 } else { 0 }) {
        Some((amount, exact)) if exact || !name.contains('/') => amount,
        _ if name == CPU => return Err("write cores, such as 2, 0.5 or 500m".into()),
        _ if is_bytes => return Err("write a size such as 512Mi, 8Gi or 8G, with no B".into()),
        _ => return Err("write a whole number, 0 or more".into()),
    };
    bounded(amount)
}

pub(crate) fn bounded(amount: u128) -> Result<u64, String> {
    if amount > AMOUNT_MAX { Err("write a smaller amount".into()) } else { Ok(amount as u64) }
}

/// A quantity times ten to the `power`, rounded up, and whether that was exact.
pub(crate) fn scaled(text: &str, power: i32) -> Option<(u128, bool)> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, suffix) = text.split_at(end);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = [whole, fraction].concat().parse().ok()?;
    let position =
        |units: &[&str]| (1..).zip(units).find(|(_, unit)| **unit == suffix).map(|(at, _)| at);
    let (shift, exponent) = match suffix {
        "" => (0, 0),
        "m" => (0, -3),
        "u" => (0, -6),
        "n" => (0, -9),
        _ => match position(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) {
            Some(at) => (10 * at, 0),
            None => match position(&["k", "M", "G", "T", "P", "E"]) {
                Some(at) => (0, 3 * at),
                None => (0, suffix.strip_prefix(['e', 'E'])?.parse::<i8>().ok()?.into()),
            },
        },
    };
    let exponent = exponent + power - fraction.len() as i32;
    // What has overflowed must not be divided back into a plausible amount.
    let digits = digits.checked_mul(1 << shift).or((exponent >= 0).then_some(u128::MAX))?;
    let scale = 10u128.saturating_pow(exponent.unsigned_abs());
    Some(match exponent {
        0.. => (digits.saturating_mul(scale), true),
        _ => (digits.div_ceil(scale), digits.is_multiple_of(scale)),
    })
}

/// Splits words as a shell would, and expands nothing.
pub fn words(text: &str) -> Result<Vec<String>, String> {
    shlex::split(text).ok_or_else(|| "close each quote, as in --resume 'my run/last.pt'".into())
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
        for text in ["", "big", "-1", "1GB2MB", "1X", "99999999999TB"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn resources_are_kubernetes_quantities() {
        let good = [
            ("cpu=4", CPU, 4000),
            ("cpu=500m", CPU, 500),
            (" cpu = .1 ,", CPU, 100),
            ("cpu=0.0001", CPU, 1),
            ("memory=1.5Gi", MEMORY, 3 << 29),
            ("memory=129e6", MEMORY, 129_000_000),
            ("memory=1E", MEMORY, 10u64.pow(18)),
            ("gpu=2", GPU, 2),
            ("pods=500", PODS, 500),
            ("nvidia.com/gpu=0", GPU, 0),
            ("example.com/fpga=1k", "example.com/fpga", 1000),
        ];
        for (text, name, amount) in good {
            assert_eq!(resources(text), Ok(Resources::from([(name, amount)])), "{text}");
        }
        let bad = [
            ("", "such as cpu=4"),
            ("cpu", "NAME=AMOUNT"),
            ("cpus=4", "did you mean `cpu`"),
            ("cpu=-1", "write cores"),
            ("cpu=1.2.3", "write cores"),
            ("memory=8GB", "with no B"),
            ("memory=9e99", "smaller"),
            ("memory=655363.922337203685477580700Ti", "write a size"),
            ("gpu=0.5", "whole number"),
            ("gpu=1,nvidia.com/gpu=1", "only once"),
        ];
        for (text, hint) in bad {
            assert!(resources(text).unwrap_err().contains(hint), "{text}");
        }
    }
}
