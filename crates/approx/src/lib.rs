//! Approximate aggregates from a generative model, after Fang, Xue and Zhou, with intervals that real rows make honest.
//! docs/approximate.md explains the method. Filters are the server's to evaluate: this crate sees only their `Matches`.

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
