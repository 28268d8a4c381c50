//! Plays recorded or made-up deliveries over one link, through the dispatcher that serves real consumers.

use traffic::Microseconds;

use crate::journal::Delivery;
use crate::{Backlog, DispatchOrder, Dispatcher, Item, Level, PriorityClass, Rank, SizeBucket};

/// Bounds the work for an item. Smaller pieces would change little.
const MOST_PIECES: u32 = 64;

/// A set holds items in the order of their arrival.
#[derive(Clone, Copy)]
pub struct Set<'a> {
    pub items: &'a [Delivery],
    pub max_wait: Microseconds,
}

/// Records how an item has fared so far. Times are in seconds.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub bytes_left: u32,
    pub pieces_sent: u32,
    /// The item arrived, or its last piece ended, this long after the set's start.
    pub queued_at: f64,
    pub waited: f64,
    /// Sums the weighted wait of other items while this one had the link.
    pub imposed: f64,
}

impl Set<'_> {
    /// Plays the set under an order, with one priority class for each level.
    pub fn under(self, order: &DispatchOrder) -> Vec<Progress> {
        let priority_class = |number: usize| match self.items[number].level {
            Level::ALARM => PriorityClass::ALARMS,
            Level::REQUESTED => PriorityClass::REQUESTED,
            level => PriorityClass::numbered(level.number().into()),
        };
        self.run(priority_class, |number, bucket, _| order.rank(self.items[number].level, bucket))
    }

    /// Plays the set with one priority class for each item, so that any order is possible.
    pub fn ranked(self, rank: impl Fn(usize, SizeBucket, &Progress) -> Rank) -> Vec<Progress> {
        self.run(|number| PriorityClass::numbered(number as u32), rank)
    }

    fn run(
        self,
        priority_class: impl Fn(usize) -> PriorityClass,
        rank: impl Fn(usize, SizeBucket, &Progress) -> Rank,
    ) -> Vec<Progress> {
        let start = self.items.first().map_or(0, |first| first.sent_at);
        let arrive = |it: &Delivery| Progress {
            bytes_left: it.bytes.max(1),
            queued_at: (it.sent_at - start) as f64 / 1e6,
            ..Progress::default()
        };
        let mut progress: Vec<_> = self.items.iter().map(arrive).collect();
        let queued_item = |number: usize, bytes: u32| Item {
            id: number as i64 + 1,
            bucket: priority_class(number).bucket_for(bytes),
            sent_at: self.items[number].sent_at - start,
        };
        let mut backlog = Backlog::default();
        let mut dispatcher = Dispatcher::default();
        let mut now = 0.0;
        let mut arrived = 0;
        let mut waiting_weight = 0.0;
        let mut on_link = None::<usize>;
        loop {
            while let Some(new) = progress.get(arrived).copied().filter(|new| new.queued_at <= now) {
                let weight = self.items[arrived].level.weight();
                backlog.add(queued_item(arrived, new.bytes_left));
                if let Some(number) = on_link {
                    progress[number].imposed += weight * (now - new.queued_at);
                }
                (arrived, waiting_weight) = (arrived + 1, waiting_weight + weight);
            }
            let rank = |item: Item| rank(item.id as usize - 1, item.bucket, &progress[item.id as usize - 1]);
            let overdue = ((now * 1e6) as Microseconds).saturating_sub(self.max_wait);
            on_link = backlog.take_next(&mut dispatcher, &rank, overdue).map(|item| item.id as usize - 1);
            let Some(number) = on_link else {
                let Some(next) = progress.get(arrived) else { return progress };
                now = next.queued_at;
                continue;
            };
            let (item, own) = (&self.items[number], &mut progress[number]);
            let piece = item.piece_bytes.max(item.bytes.div_ceil(MOST_PIECES)).clamp(1, own.bytes_left);
            let seconds = f64::from(item.seconds) * f64::from(piece) / f64::from(item.bytes.max(1));
            own.waited += now - own.queued_at;
            own.imposed += seconds * (waiting_weight - item.level.weight());
            now += seconds;
            (own.bytes_left, own.pieces_sent, own.queued_at) = (own.bytes_left - piece, own.pieces_sent + 1, now);
            match own.bytes_left {
                0 => waiting_weight -= item.level.weight(),
                bytes => backlog.add(queued_item(number, bytes)),
            }
        }
    }
}

/// The waits are in seconds.
#[derive(Clone, Copy, Default)]
pub struct Waits {
    /// Holds, for each level, the number of items and the sum of their waits.
    sums: [(f64, f64); 5],
}

impl Waits {
    pub fn over<'a>(sets: &[Set<'a>], play: impl Fn(Set<'a>) -> Vec<Progress>) -> Self {
        let mut waits = Self::default();
        for (item, progress) in sets.iter().flat_map(|&set| set.items.iter().zip(play(set))) {
            let (count, sum) = &mut waits.sums[item.level.place()];
            (*count, *sum) = (*count + 1.0, *sum + progress.waited);
        }
        waits
    }

    pub fn mean(&self) -> f64 {
        self.mean_by(|_| 1.0)
    }

    pub fn weighted(&self) -> f64 {
        self.mean_by(Level::weight)
    }

    pub fn at(&self, level: Level) -> f64 {
        self.mean_by(|other| f64::from(u8::from(other == level)))
    }

    fn mean_by(&self, weight: impl Fn(Level) -> f64) -> f64 {
        let total = |part: fn((f64, f64)) -> f64| Level::ALL.map(|it| weight(it) * part(self.sums[it.place()]));
        total(|it| it.1).iter().sum::<f64>() / total(|it| it.0).iter().sum::<f64>().max(f64::MIN_POSITIVE)
    }
}
