//! Predicts how long a plan takes. `plan` describes its operators and their rows, `work` counts what each operator
//! does, and `model` prices that work. No feature names a table or a column, so one model serves every database.

pub mod counts;
mod local;
mod model;
pub mod plan;
pub mod training;
mod uncertain;
pub mod work;

pub use local::LocalTimes;
pub use model::{Forecast, TimeModel};
pub use uncertain::{End, Uncertain};
