//! Reads a field as text, a number, a flag or a choice, whether or not it is in quotes.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::Field;
use super::tree::Value;
use crate::quantity;
use crate::wording::quoted;

/// Kubernetes' counts are signed 32-bit numbers.
const COUNT_MAX: u32 = i32::MAX as u32;

impl<'a> Field<'a> {
    /// The field's text, or `None` with no error if it is not text.
    pub fn peek(self) -> Option<&'a str> {
        if let Value::Text { text, .. } = self.value() { Some(text) } else { None }
    }

    pub fn text(self) -> Option<&'a str> {
        self.expect(self.is_text(), "a single value", "quote text that holds `: `, { or [");
        let text = self.peek()?;
        if text.contains('\0') {
            self.error("it holds a NUL character", "remove it: no process can be given one");
            return None;
        }
        Some(text)
    }

    /// The field's text unless it is empty, since Go programs write `""` for what is not set.
    pub fn filled(self) -> Option<&'a str> {
        self.text().filter(|text| !text.is_empty())
    }

    /// Parses the field's text with `read`, whose error becomes the hint.
    pub fn parse<T>(self, what: &str, read: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        let text = self.text()?;
        let refuse = |hint| self.error(format!("{} is not {what}", quoted(text)), hint);
        read(text.trim()).map_err(refuse).ok()
    }

    pub fn flag(self) -> Option<bool> {
        self.parse("a flag", |text| boolean(text).ok_or_else(|| "write true or false".into()))
    }

    pub fn within<T>(self, range: RangeInclusive<T>) -> Option<T>
    where
        T: TryFrom<i64> + PartialOrd + Display,
    {
        self.parse("a valid number", |text| whole(text, range))
    }

    pub fn count(self) -> Option<u32> {
        self.within(0..=COUNT_MAX)
    }

    pub fn positive(self) -> Option<u32> {
        self.within(1..=COUNT_MAX)
    }

    pub fn integer(self) -> Option<i32> {
        self.within(i32::MIN..=i32::MAX)
    }

    pub fn seconds(self) -> Option<Duration> {
        self.count().map(|seconds| Duration::from_secs(seconds.into()))
    }

    pub fn duration(self) -> Option<Duration> {
        self.parse("a duration", quantity::duration)
    }

    pub fn positive_duration(self) -> Option<Duration> {
        self.parse("a valid duration", quantity::positive_duration)
    }

    pub fn choice<T: Copy>(self, what: &str, choices: &[(&str, T)]) -> Option<T> {
        self.choice_by(what, choices, str::eq)
    }

    pub fn choice_in_any_case<T: Copy>(self, what: &str, choices: &[(&str, T)]) -> Option<T> {
        self.choice_by(what, choices, str::eq_ignore_ascii_case)
    }

    fn choice_by<T: Copy>(
        self,
        what: &str,
        choices: &[(&str, T)],
        same: fn(&str, &str) -> bool,
    ) -> Option<T> {
        let text = self.filled()?.trim();
        let found = choices.iter().find(|(name, _)| same(name, text));
        if found.is_none() {
            self.unknown(what, text, choices.iter().map(|&(name, _)| name));
        }
        found.map(|&(_, value)| value)
    }

    pub fn texts(self) -> Vec<String> {
        let hint = "write \"\" for empty text, and put `~` or `null` in quotes";
        self.items().filter_map(|item| item.required(hint).text()).map(str::to_owned).collect()
    }

    pub fn labels(self) -> BTreeMap<String, String> {
        let label = |(key, field): (&str, Field)| (key.into(), field.text().unwrap_or("").into());
        self.entries().map(label).collect()
    }
}

/// Parses a boolean in the spellings of YAML 1.1, which Kubernetes reads.
pub fn boolean(text: &str) -> Option<bool> {
    match &*text.trim().to_ascii_lowercase() {
        "true" | "yes" | "on" => Some(true),
        "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// Parses a whole number in `range`. It also takes `2.0` and `1e3`, from programs that know only floats.
pub fn whole<T>(text: &str, range: RangeInclusive<T>) -> Result<T, String>
where
    T: TryFrom<i64> + PartialOrd + Display,
{
    let digits = text.replace('_', "");
    let float = || digits.parse().ok().filter(|number: &f64| number.fract() == 0.0);
    let number = digits.parse::<i64>().ok().or_else(|| float().map(|number| number as i64));
    if text.trim_start_matches(['-', '+']).starts_with('0')
        && number.is_some_and(|number| number.unsigned_abs() > 7)
    {
        return Err("leave out the leading zero, which some readers take to mean octal".into());
    }
    number
        .and_then(|number| T::try_from(number).ok())
        .filter(|number| range.contains(number))
        .ok_or_else(|| format!("write a whole number from {} to {}", range.start(), range.end()))
}
