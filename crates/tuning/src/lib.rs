//! The worker's judgement: when traffic has drifted, whether an index helped, and what makes room for another.
//!
//! Time is counted in cycles: looks at a database that found new traffic, at most one for each `stis.naptime`.
//! docs/worker.md lists the main thresholds.

pub mod drift;
pub mod exclusion;
pub mod room;
pub mod standbys;
pub mod state;
mod stats;
pub mod tables;
mod timing;
pub mod tracker;
pub mod training;
pub mod trial;
pub mod window;

pub use stats::StatementStats;
pub use timing::TimingStats;

pub type Cycle = u32;
/// A fingerprint and a role.
pub type StatementId = (u64, u32);

pub fn statement_id(identity: traffic::Identity) -> StatementId {
    (identity.fingerprint, identity.role)
}
