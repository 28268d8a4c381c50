//! Parses `stis.window`, which gives the times of the week at which the worker may build.

use std::str::FromStr;

use itertools::Itertools;
use regex_lite::Regex;

const DAY: usize = 24 * 60;
const WEEK: usize = 7 * DAY;
const DAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

/// Records whether each minute of the week is open, from Monday on.
#[derive(Clone, Debug, PartialEq)]
pub struct Window(Vec<bool>);

impl Window {
    /// Returns the minutes from the start of `minute` of the week until the window closes, or `None` if it never does.
    pub fn minutes_left(&self, minute: usize) -> Option<usize> {
        self.0.iter().cycle().skip(minute).take(WEEK).position(|&is_open| !is_open)
    }
}

impl FromStr for Window {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let pattern = r"^(?:([a-z]+)(?:\s*-\s*([a-z]+))?)?\s*(?:(\d\d?(?::\d\d)?)\s*-\s*(\d\d?(?::\d\d)?))?$";
        let pattern = Regex::new(pattern).expect("a valid pattern");
        let text = text.to_lowercase().replace('–', "-");
        let entries = text.split([',', ';']).map(str::trim).filter(|entry| !entry.is_empty()).collect_vec();
        let mut open = vec![entries.is_empty(); WEEK];
        let mut has_bare_day = false;
        for entry in entries {
            let parts =
                pattern.captures(entry).ok_or_else(|| format!("\"{entry}\" is not a range of days or times."))?;
            let part = |number: usize| parts.get(number).map(|it| it.as_str());
            let (first, last) = match part(1) {
                Some(first) => (day(first)?, day(part(2).unwrap_or(first))?),
                None => (0, 6),
            };
            let (start, end) = (minute(part(3).unwrap_or("0"))?, minute(part(4).unwrap_or("24"))?);
            if start == end || start == DAY {
                return Err(format!("\"{entry}\" could mean no time or the whole day."));
            }
            if has_bare_day && part(1).is_some() && part(3).is_some() {
                return Err(format!("The times in \"{entry}\" could be meant for the day before it too."));
            }
            has_bare_day = part(2).is_none() && part(3).is_none();
            let end = if end > start { end } else { end + DAY };
            for day in first..=if last >= first { last } else { last + 7 } {
                (start..end).for_each(|minute| open[(day * DAY + minute) % WEEK] = true);
            }
        }
        Ok(Self(open))
    }
}

fn day(name: &str) -> Result<usize, String> {
    DAYS.iter()
        .position(|day| name.len() >= 2 && day.starts_with(name))
        .ok_or_else(|| format!("\"{name}\" is not a day."))
}

fn minute(time: &str) -> Result<usize, String> {
    let (hours, minutes) = time.split_once(':').unwrap_or((time, "0"));
    let parts = hours.parse::<usize>().ok().zip(minutes.parse::<usize>().ok()).filter(|&(_, minutes)| minutes < 60);
    let minute = parts.map(|(hours, minutes)| hours * 60 + minutes).filter(|&minute| minute <= DAY);
    minute.ok_or_else(|| format!("\"{time}\" is not a time of day."))
}
