//! Index selection as Xu, Qiao, Chen et al. learn it (Radio Communications Technology 49(4), 2023): a benefit network
//! stands in for the planner, and a DDPG policy chooses against it. docs/learning.md explains both.

pub mod benefit;
mod briefing;
pub mod encoding;
mod episode;
mod estimator;
pub mod experience;
mod features;

mod latency;
mod model;
pub mod training;

pub use briefing::{Briefing, LeftOut};
pub use latency::Proof;
pub use model::{Accuracy, Loaded, Model};
