//! Estimates aggregates from a generative model, after Fang, Xue and Zhou, and calibrates the intervals with real rows.
//! docs/approximate.md explains the method. The server evaluates the filters, so this crate sees only their `Matches`.

pub mod blocks;
mod calibrated;
mod coverage;
mod encoding;
mod estimate;
mod gan;
mod matches;
pub mod model;
mod pairing;
pub mod sample;
mod strata;
pub mod training;

pub use estimate::{Aggregate, Estimate, Interval, Part};
pub use matches::Matches;
pub use model::TableModel;
