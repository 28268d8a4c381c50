//! Learns index selection after Xu, Qiao, Chen et al. (Radio Communications Technology 49(4), 2023). A benefit network
//! stands in for the planner, and a DDPG policy chooses against it. docs/learning.md explains both.

pub mod benefit;
mod bound_model;
pub mod encoding;
mod episode;
mod estimator;
mod features;
pub mod history;

mod latency;
mod model;
pub mod training;

pub use bound_model::{Ablation, BoundModel};
pub use latency::ValidationError;
pub use model::{Accuracy, Loaded, Model};
