//! Chooses indexes for a workload. The `Planner` trait states all that the search needs from the server.

pub mod candidates;
mod index;
pub mod keys;
pub mod search;
mod shape;
pub mod size;
mod trie;
pub mod upkeep;
pub mod vetted;
pub mod workload;

pub use index::{BRIN_RANGE_PAGES, Index, Key, Method, NAME_PREFIX, Operand, TableId};
pub use shape::{Clause, Condition, Filter, Scan, Test};
pub use trie::IndexSet;
