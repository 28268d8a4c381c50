//! Hypothetical indexes: their definitions, sizes and statistics, and planning with them.

mod definition;
mod demotion;
mod effort;
mod family;
mod hazard;
mod hypothetical;
mod measure;
pub mod operand;
mod planning;
mod sample;
mod statement;
mod stored;
mod vetting;

pub use definition::Definition;
pub use hazard::Hazard;
pub use hypothetical::Hypothetical;
pub use measure::{Purpose, Workshop};
pub use planning::{PlannedTable, Planning};
pub use statement::{Planned, Scenario, Statement};
