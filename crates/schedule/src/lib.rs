//! Which of the items that wait for one link goes next. docs/queue.md explains the levels and the order.

mod backlog;
pub mod chores;
mod dispatch;
pub mod journal;
mod level;
mod order;
mod shelf;
pub mod simulation;
pub mod training;

pub use backlog::Backlog;
pub use dispatch::{Dispatcher, Item, Shelves};
pub use level::{Interest, Level, Levels};
pub use order::{Model, Order, Rank, Rule};
pub use shelf::{LARGEST_ITEM, Lane, Shelf};
