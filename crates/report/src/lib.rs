//! One HTML page that needs no other file and runs no script. Every text is escaped, and none enters a chart.

mod charts;
mod page;

pub use page::render;

/// A point of a chart.
pub type Point = (f64, f64);

#[derive(Default)]
pub struct Report {
    pub database: String,
    /// When it was made, and for whom.
    pub byline: String,
    /// Each with its label.
    pub facts: Vec<(&'static str, String)>,
    /// The heaviest first.
    pub statements: Vec<StatementRow>,
    pub steps: Vec<StepRow>,
    pub plans: Vec<Plans>,
    /// Megabytes of new indexes, and the share of the time that they save.
    pub gains: Vec<Point>,
    /// What is left of it.
    pub budget_megabytes: f64,
    /// Seconds before the report, and the drift then.
    pub drifts: Vec<Point>,
    /// The newest first.
    pub actions: Vec<HistoryRow>,
    pub trials: Vec<TrialRow>,
    /// For each round of training.
    pub losses: Vec<f64>,
    pub rewards: Vec<f64>,
}

pub struct StatementRow {
    pub text: String,
    /// Of the time.
    pub share: f64,
    pub calls: f64,
    pub milliseconds: f64,
}

pub struct StepRow {
    pub ddl: String,
    pub size: Option<String>,
    pub time_saved: Option<f64>,
    pub reason: String,
}

pub struct Plans {
    pub statement: String,
    pub before: String,
    pub after: String,
}

pub struct HistoryRow {
    pub seconds_ago: f64,
    pub time: String,
    pub action: String,
    pub subject: String,
    pub reason: String,
}

/// An index's speed-ups.
pub struct TrialRow {
    pub subject: String,
    pub predicted: f64,
    pub measured: f64,
}

/// With character references for all else, a page reads the same in whatever encoding it is sent and saved.
pub fn in_ascii(page: &str) -> String {
    page.chars().fold(String::new(), |mut ascii, character| {
        match character.is_ascii() {
            true => ascii.push(character),
            false => ascii += &format!("&#{};", u32::from(character)),
        }
        ascii
    })
}
