//! Times as logs and spreadsheets write them.

use std::time::Duration;

use jiff::Timestamp;
use jiff::civil::{Date, Time};
use jiff::tz::TimeZone;

use crate::quantity;

const HINT: &str = "write days, such as 3.5; a time with a unit, such as 90s; or 2024-03-30 14:05";
/// No count of days is this large, and Unix time has been since 1973.
const UNIX_MIN: f64 = 1e8;

/// Reads the times of one file, which must all be dates or all be numbers.
pub(super) struct Moments {
    /// In dates whose year comes last. `None` if no date of the file shows it.
    day_first: Option<bool>,
    are_dates: Option<bool>,
}

impl Moments {
    pub fn new<'a>(cells: impl Iterator<Item = &'a str>) -> Moments {
        let mut orders = cells.filter_map(|cell| match split(cell)? {
            ([(32..), ..], ..) => None,
            ([(13..), ..], ..) | (_, '.', _) => Some(true),
            ([_, (13..), _], ..) => Some(false),
            _ => None,
        });
        Moments { day_first: orders.next(), are_dates: None }
    }

    pub fn are_dates(&self) -> bool {
        self.are_dates == Some(true)
    }

    /// The error is a hint.
    pub fn read(&mut self, cell: &str) -> Result<Duration, &'static str> {
        let (time, is_date) = match cell.replace(',', ".").parse::<f64>() {
            Ok(number) => {
                let seconds = match number {
                    ..UNIX_MIN => number * 86_400.0,
                    ..1e11 => number,
                    _ => number / 1000.0,
                };
                let ms =
                    Some(seconds * 1000.0).filter(|ms| (0.0..1e15).contains(ms)).ok_or(HINT)?;
                (Duration::from_millis(ms.round() as u64), number >= UNIX_MIN)
            }
            Err(_) => match quantity::duration(cell) {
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
        let (numbers, _, clock) = split(cell).ok_or(HINT)?;
        let (year, month, day) = match (numbers, self.day_first) {
            ([year @ (32..), month, day], _)
            | ([day, month, year], Some(true))
            | ([month, day, year], Some(false)) => (year, month, day),
            (_, None) => return Err("no date shows whether the day is first; write 2024-03-30"),
        };
        let year = if year < 100 { year + 2000 } else { year };
        let date = || Date::new(year, month.try_into().ok()?, day.try_into().ok()?).ok();
        let forms = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p", "%I:%M %p"];
        let clock = clock.trim_end_matches("UTC").trim().replace(['\u{a0}', '\u{202f}'], " ");
        let time = forms.iter().find_map(|form| Time::strptime(form, &clock).ok());
        let time = time.or(clock.is_empty().then(Time::midnight)).ok_or(HINT)?;
        TimeZone::UTC.to_timestamp(date().ok_or(HINT)?.to_datetime(time)).map_err(|_| HINT)
    }
}

/// A date's three numbers, what parts them, and the time of day.
fn split(cell: &str) -> Option<([i16; 3], char, &str)> {
    let (date, clock) = cell.split_once([' ', 'T']).unwrap_or((cell, ""));
    let mark = date.chars().find(|c| "-/.".contains(*c))?;
    let numbers = date.trim_end_matches(',').split(mark).map(|number| number.parse().ok());
    Some((numbers.collect::<Option<Vec<i16>>>()?.try_into().ok()?, mark, clock))
}
