//! Decides which of the items that wait for one link goes next. docs/queue.md explains the levels and the order.

mod backlog;
mod bucket;
mod dispatch;
pub mod jobs;
pub mod journal;
mod level;
mod order;
pub mod simulation;
pub mod training;

pub use backlog::Backlog;
pub use bucket::{LARGEST_ITEM, PriorityClass, SizeBucket};
pub use dispatch::{Buckets, Dispatcher, Item};
pub use level::{Interest, Level, Levels};
pub use order::{ChannelModel, DispatchOrder, Rank, Rule};
