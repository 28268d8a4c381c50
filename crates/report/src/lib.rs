//! Renders one HTML page that needs no other file and runs no script. Every text is escaped, and none enters a chart.

mod charts;
mod page;

pub use page::render;

pub type Point = (f64, f64);

#[derive(Default)]
pub struct Report {
    pub database: String,
    /// The byline says when the report was made, and for whom.
    pub byline: String,
    /// Each fact follows its label.
    pub facts: Vec<(&'static str, String)>,
    /// The heaviest statement comes first.
    pub statements: Vec<StatementRow>,
    pub steps: Vec<StepRow>,
    pub plans: Vec<Plans>,
    /// Each point gives megabytes of new indexes, and the share of the time that they save.
    pub gains: Vec<Point>,
    /// This much of the budget is left.
    pub budget_megabytes: f64,
    /// Each point gives seconds before the report, and the drift at that time.
    pub drifts: Vec<Point>,
    /// The newest action comes first.
    pub actions: Vec<HistoryRow>,
    pub trials: Vec<TrialRow>,
    /// The losses and the rewards have one value for each round of training.
    pub losses: Vec<f64>,
    pub rewards: Vec<f64>,
}

pub struct StatementRow {
    pub text: String,
    /// The statement takes this share of the workload's time.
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

/// Compares an index's predicted speed-up with the measured one.
pub struct TrialRow {
    pub subject: String,
    pub predicted: f64,
    pub measured: f64,
}

/// Writes all but ASCII as character references, so that a page reads the same in whatever encoding it is sent and
/// saved.
pub fn in_ascii(page: &str) -> String {
    page.chars().fold(String::new(), |mut ascii, character| {
        match character.is_ascii() {
            true => ascii.push(character),
            false => ascii += &format!("&#{};", u32::from(character)),
        }
        ascii
    })
}
