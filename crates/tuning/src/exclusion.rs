//! Parses `stis.exclude`, which names the tables that the worker leaves alone.

use std::str::FromStr;

use itertools::Itertools;
use regex_lite::Regex;

const NAME: &str = r#""(?:[^"]|"")+"|[^\s".,;']+"#;

/// Each entry has a pattern for the schema, if one was given, and a pattern for the table.
#[derive(Clone, Debug, Default)]
pub struct Exclusion(Vec<(Option<Regex>, Regex)>);

impl Exclusion {
    /// A name without a schema stands for that table in any schema, and for the schema of that name.
    pub fn covers(&self, schema: &str, table: &str) -> bool {
        self.0.iter().any(|(qualifier, name)| match qualifier {
            Some(qualifier) => qualifier.is_match(schema) && name.is_match(table),
            None => name.is_match(table) || name.is_match(schema),
        })
    }
}

impl FromStr for Exclusion {
    type Err = String;

    fn from_str(mut text: &str) -> Result<Self, String> {
        let entry = Regex::new(&format!(r"^\s*(?:(?:({NAME})\s*\.\s*)?({NAME}))?\s*(?:,|$)")).expect("a valid pattern");
        let mut patterns = Vec::new();
        while !text.is_empty() {
            let fault = || format!("It does not read as a list of names from \"{}\" on.", text.trim());
            let parts = entry.captures(text).ok_or_else(fault)?;
            let part = |number: usize| parts.get(number).map(|it| pattern(it.as_str()).ok_or_else(fault)).transpose();
            let schema = part(1)?;
            patterns.extend(part(2)?.map(|table| (schema, table)));
            text = &text[parts[0].len()..];
        }
        Ok(Self(patterns))
    }
}

/// Without quotes, letter case does not matter and `*` stands for anything.
fn pattern(name: &str) -> Option<Regex> {
    let body = match name.strip_prefix('"').and_then(|name| name.strip_suffix('"')) {
        Some(quoted) => regex_lite::escape(&quoted.replace("\"\"", "\"")),
        None => format!("(?is){}", name.split('*').map(regex_lite::escape).join(".*")),
    };
    Regex::new(&format!("^{body}$")).ok()
}
