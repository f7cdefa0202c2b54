//! Times as logs and spreadsheets write them.

use std::time::Duration;

use jiff::Timestamp;
use jiff::civil::{Date, Time};
use jiff::fmt::strtime::BrokenDownTime;
use jiff::tz::TimeZone;

use crate::quantity;

const HINT: &str = "write days, such as 3.5; a time with a unit, such as 90s; or 2024-03-30 14:05";
/// A number this large is Unix time, which passed it in 1973, rather than a count of days.
const UNIX_MIN: f64 = 1e8;

/// Reads the times of one file, which must all be dates or all be numbers.
pub(super) struct Moments {
    /// Whether the day comes first in dates whose year is last. It is `None` if no date in the file shows that.
    day_first: Option<bool>,
    /// The file has a number whose comma can only be a decimal separator.
    has_decimal_commas: bool,
    are_dates: Option<bool>,
}

impl Moments {
    pub fn new<'a>(cells: impl Iterator<Item = &'a str> + Clone) -> Moments {
        let is_decimal =
            |cell: &str| cell.contains(',') && !may_be_grouped(cell) && number(cell).is_some();
        let has_decimal_commas = cells.clone().any(is_decimal);
        let mut orders = cells.filter_map(|cell| match split(cell)? {
            ([(32..), ..], ..) => None,
            ([(13..), ..], ..) | (_, '.', _) => Some(true),
            ([_, (13..), _], ..) => Some(false),
            _ => None,
        });
        Moments { day_first: orders.next(), has_decimal_commas, are_dates: None }
    }

    pub fn are_dates(&self) -> bool {
        self.are_dates == Some(true)
    }

    /// Parses one time. The error is a hint.
    pub fn read(&mut self, cell: &str) -> Result<Duration, &'static str> {
        if may_be_grouped(cell) && !self.has_decimal_commas {
            return Err(
                "its comma may mark thousands or decimals; write it without, or with a point",
            );
        }
        let (time, is_date) = match number(cell) {
            Some(number) => {
                let seconds = match number {
                    ..UNIX_MIN => number * 86_400.0,
                    ..1e11 => number,
                    _ => number / 1000.0,
                };
                let ms =
                    Some(seconds * 1000.0).filter(|ms| (0.0..1e15).contains(ms)).ok_or(HINT)?;
                (Duration::from_millis(ms.round() as u64), number >= UNIX_MIN)
            }
            None => match quantity::duration(cell) {
                Ok(time) => (time, false),
                Err(_) => (self.date(cell)?.as_duration().try_into().map_err(|_| HINT)?, true),
            },
        };
        match *self.are_dates.get_or_insert(is_date) == is_date {
            true => Ok(time),
            false => Err("write all the times as dates, or none"),
        }
    }

    fn date(&self, cell: &str) -> Result<Timestamp, &'static str> {
        if let Ok(timestamp) = cell.parse() {
            return Ok(timestamp);
        }
        let (date, clock) = with_month_name(cell).map_or_else(|| self.in_numbers(cell), Ok)?;
        let forms = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p", "%I:%M %p"];
        let clock = clock.trim_end_matches("UTC").trim().replace(['\u{a0}', '\u{202f}'], " ");
        let time = forms.iter().find_map(|form| Time::strptime(form, &clock).ok());
        let time = time.or(clock.is_empty().then(Time::midnight)).ok_or(HINT)?;
        TimeZone::UTC.to_timestamp(date.to_datetime(time)).map_err(|_| HINT)
    }

    fn in_numbers<'a>(&self, cell: &'a str) -> Result<(Date, &'a str), &'static str> {
        let (numbers, _, clock) = split(cell).ok_or(HINT)?;
        let (year, month, day) = match (numbers, self.day_first) {
            ([year @ (32..), month, day], _)
            | ([day, month, year], Some(true))
            | ([month, day, year], Some(false)) => (year, month, day),
            (_, None) => return Err("no date shows whether the day is first; write 2024-03-30"),
        };
        let date = || Date::new(in_full(year), month.try_into().ok()?, day.try_into().ok()?).ok();
        Ok((date().ok_or(HINT)?, clock))
    }
}

fn number(cell: &str) -> Option<f64> {
    cell.replace(',', ".").parse().ok()
}

/// Whether the comma may be a thousands separator, as in `1,200`.
fn may_be_grouped(cell: &str) -> bool {
    let fits =
        |(head, tail): (&str, &str)| head.len() <= 3 && !head.starts_with('0') && tail.len() == 3;
    cell.split_once(',').is_some_and(fits) && number(cell).is_some()
}

fn in_full(year: i16) -> i16 {
    if year < 100 { year + 2000 } else { year }
}

/// Parses a date with a month's name. Returns it, and the text of the time of day.
fn with_month_name(cell: &str) -> Option<(Date, &str)> {
    let forms = ["%d %B %Y", "%d %b %Y", "%d-%b-%Y", "%B %d, %Y", "%b %d, %Y"];
    let (parts, length) =
        forms.iter().find_map(|form| BrokenDownTime::parse_prefix(form, cell).ok())?;
    let date = Date::new(in_full(parts.year()?), parts.month()?, parts.day()?).ok()?;
    Some((date, cell[length..].trim_start_matches(',')))
}

/// Splits a cell into the date's three numbers, their separator, and the time of day.
fn split(cell: &str) -> Option<([i16; 3], char, &str)> {
    let (date, clock) = cell.split_once([' ', 'T']).unwrap_or((cell, ""));
    let mark = date.chars().find(|c| "-/.".contains(*c))?;
    let numbers = date.trim_end_matches(',').split(mark).map(|number| number.parse().ok());
    Some((numbers.collect::<Option<Vec<i16>>>()?.try_into().ok()?, mark, clock))
}
