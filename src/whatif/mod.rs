//! Hypothetical indexes: their definitions, sizes and statistics, and planning with them.

mod definition;
mod demotion;
mod effort;
mod family;
mod hazard;
mod hooks;
mod hypothetical;
mod measure;
pub mod parameters;
mod sample;
pub mod statement;
mod statistics;
mod stored;
mod vetting;

pub use definition::Definition;
pub use hazard::Hazard;
pub use hooks::{PlannedTable, install as install_hooks, is_own_planning};
pub use hypothetical::Hypothetical;
pub use measure::{Purpose, Workshop};
pub use statement::{Planned, Scenario, Statement};
