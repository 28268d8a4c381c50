//! The worker's judgement: when traffic has drifted, whether an index helped, and what makes room for another.
//!
//! Time is counted in cycles: looks at a database that found new traffic, at most one for each `stis.naptime`.
//! docs/worker.md lists the main thresholds.

pub mod drift;
pub mod exclusion;
mod habit;
pub mod memory;
pub mod room;
pub mod standbys;
pub mod tables;
mod tally;
pub mod training;
pub mod trial;
pub mod watch;
pub mod window;

pub use habit::Habit;
pub use tally::Tally;

pub type Cycle = u32;
/// A fingerprint and a role.
pub type StatementId = (u64, u32);

pub fn statement_id(identity: traffic::Identity) -> StatementId {
    (identity.fingerprint, identity.role)
}
