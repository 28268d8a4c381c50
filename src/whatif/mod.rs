//! Defines hypothetical indexes, estimates their sizes and statistics, and plans statements with them.

mod adjusted_cost;
mod definition;
mod demotion;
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
pub use measure::{Purpose, WhatIfContext};
pub use planning::{PlannedTable, Planning};
pub use statement::{PlannableStatement, Planned, Scenario};
