//! Implements the transfer queue. Each channel is a table, so its items commit, survive a crash and are dumped as any
//! rows are.

mod alarms;
mod buckets;
mod channel;
mod consumer;
mod counts;
pub mod grants;
mod ids;
pub mod journal;
pub mod pending;
pub mod policy;
pub mod receipts;
mod row;
pub mod sending;
pub mod status;
mod wake;

pub use channel::{Channel, Name, Right, hand_over_channels, is_channel};
pub use consumer::{DequeueOptions, LeasedItem, take};

pub fn reserve_shared_memory() {
    journal::reserve_shared_memory();
    counts::reserve_shared_memory();
}
