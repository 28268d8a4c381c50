//! Decides for the worker when traffic has drifted, whether an index helped, and which index makes room for another.
//!
//! Time is counted in cycles. A cycle is an observation of a database that found new traffic, and there is at most one
//! for each `stis.naptime`. Each threshold is explained beside its constant.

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
/// A statement is identified by its fingerprint and its role.
pub type StatementId = (u64, u32);

pub fn statement_id(identity: traffic::Identity) -> StatementId {
    (identity.fingerprint, identity.role)
}
