//! Defines hypothetical indexes, estimates their sizes and statistics, and plans statements with them.

#[cfg(feature = "ablation")]
pub mod adjusted_cost;
mod calls;
mod counting;
mod definition;
mod demotion;
mod family;
mod hazard;
mod hypothetical;
mod measure;
pub mod operand;
mod operators;
mod planning;
mod pricing;
mod sample;
mod scans;
mod selectivity;
mod statement;
mod stored;
mod vetting;

pub use definition::Definition;
pub use hazard::Hazard;
pub use hypothetical::Hypothetical;
pub use measure::{Purpose, WhatIfContext};
pub use planning::{PlannedTable, Planning};
pub use pricing::Pricer;
pub use statement::{PlannableStatement, Scenario};
