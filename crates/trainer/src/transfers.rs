//! Compares the transfer queue's policy with fixed rules, on synthetic traffic and without a server.
//!
//! As in the paper, there are 20 sets of 200 items, half of them held out. Within each half the load runs from 0.7 to
//! 1.1, and every second set comes in bursts.

use std::f64::consts::TAU;

use burn::backend::Autodiff;
use fastrand::Rng;
use neural::Cpu;
use schedule::journal::Delivery;
use schedule::simulation::{Progress, Set, Waits};
use schedule::training::{self, SET_ITEMS};
use schedule::{DispatchOrder, Level, Rank, Rule};

const SETS: usize = 20;
/// Each priority level gets this share of the items.
const SHARES: [f64; 5] = [0.05, 0.15, 0.25, 0.25, 0.3];
const MEAN_BYTES: f64 = 32_768.0;
const PIECE_BYTES: u32 = 16_384;
const BYTES_A_SECOND: f64 = 32_768.0;
const MAX_WAIT: i64 = 3_600_000_000;
const MEAN_BURST: f64 = 8.0;

struct Link {
    name: &'static str,
    size: fn(&mut Rng) -> f64,
    /// Each piece takes this many seconds more, whatever its size.
    latency: f64,
}

const LINKS: [Link; 4] = [
    Link { name: "exponential sizes", size: exponential, latency: 0.0 },
    Link { name: "log-normal sizes", size: log_normal, latency: 0.0 },
    Link { name: "Pareto sizes", size: pareto, latency: 0.0 },
    Link { name: "log-normal sizes, 0.5 s of latency", size: log_normal, latency: 0.5 },
];

/// This distribution and the next two each have a mean of about 1.
fn exponential(random: &mut Rng) -> f64 {
    -(1.0 - random.f64()).ln()
}

fn log_normal(random: &mut Rng) -> f64 {
    const SPREAD: f64 = 1.5;
    let normal = (2.0 * exponential(random)).sqrt() * (TAU * random.f64()).cos();
    (SPREAD * normal - SPREAD * SPREAD / 2.0).exp().min(100.0)
}

fn pareto(random: &mut Rng) -> f64 {
    const TAIL: f64 = 1.3;
    (0.3 * (exponential(random) / TAIL).exp()).min(100.0)
}

fn make_set(link: &Link, number: usize, random: &mut Rng) -> Vec<Delivery> {
    let (load, is_bursty) = (0.7 + 0.1 * (number / 2 % 5) as f64, number % 2 == 1);
    let mut clock = 0.0;
    let draw = |_| {
        if !is_bursty || random.f64() < 1.0 / MEAN_BURST {
            clock += exponential(random);
        }
        let quantile = random.f64();
        let bytes = ((link.size)(random) * MEAN_BYTES) as u32 + 1;
        let level = Level::ALL[(1..5).filter(|&count| SHARES[..count].iter().sum::<f64>() < quantile).count()];
        let seconds = f64::from(bytes) / BYTES_A_SECOND + link.latency * f64::from(bytes.div_ceil(PIECE_BYTES));
        (clock, Delivery { sent_at: 0, level, bytes, piece_bytes: PIECE_BYTES, seconds: seconds as f32, waited: 0.0 })
    };
    let drawn: Vec<_> = (0..SET_ITEMS).map(draw).collect();
    let stretch = drawn.iter().map(|it| f64::from(it.1.seconds)).sum::<f64>() / load / clock;
    drawn.into_iter().map(|(time, item)| Delivery { sent_at: (time * stretch * 1e6) as i64, ..item }).collect()
}

/// An item enters the queue of its level, and moves down one when it has used a slice. Slices double from queue to
/// queue, and the last queue is served in turns.
fn feedback_queue(set: Set, first_slice: u32) -> Vec<Progress> {
    set.ranked(|number, _, progress| {
        let (mut queue, mut used) = (set.items[number].level.place(), progress.pieces_sent);
        while used >= first_slice << queue {
            (used, queue) = (used - (first_slice << queue), (queue + 1).min(Level::LOWEST.place()));
        }
        Rank::Ordinary(queue as f32 * 1e4 + if used > 0 { 0.0 } else { 1.0 + progress.queued_at as f32 })
    })
}

/// Prints the waits on the held-out sets, in seconds.
pub fn compare(seed: u64) -> Option<()> {
    for link in &LINKS {
        let mut random = Rng::with_seed(seed);
        let items: Vec<_> = (0..SETS).map(|number| make_set(link, number, &mut random)).collect();
        let sets: Vec<_> = items.iter().map(|items| Set { items, max_wait: MAX_WAIT }).collect();
        let (seen, held_out) = sets.split_at(SETS / 2);
        let show = |name: &str, play: &dyn Fn(Set) -> Vec<Progress>| {
            let waits = Waits::over(held_out, play);
            let levels = Level::ALL.map(|level| waits.at(level).to_string()).join("\t");
            println!("{}\t{name}\t{}\t{}\t{levels}", link.name, waits.mean(), waits.weighted());
        };
        let by_bytes = |set: Set, weight: fn(Level) -> f64| {
            set.ranked(|number, _, it| Rank::Ordinary(it.bytes_left as f32 / weight(set.items[number].level) as f32))
        };
        let on_seen = |slice: u32| Waits::over(seen, |set| feedback_queue(set, slice)).mean();
        let slice = [1, 2, 4, 8].into_iter().min_by(|&a, &b| on_seen(a).total_cmp(&on_seen(b)))?;
        show("feedback queue", &|set| feedback_queue(set, slice));
        show("FIFO", &|set| set.ranked(|_, _, _| Rank::Ordinary(0.0)));
        show("shortest job first", &|set| by_bytes(set, |_| 1.0));
        show("weighted shortest job first", &|set| by_bytes(set, Level::weight));
        for rule in Rule::ALL {
            show(&format!("alarms, then {}", rule.name()), &|set| set.under(&DispatchOrder::Fixed(rule)));
        }
        let untrained = training::untrained(seen, seed)?;
        show("untrained policy", &|set| set.under(&untrained));
        let learned = training::fit::<Autodiff<Cpu>>(seen, seed, &Default::default())?;
        show("learned policy", &|set| set.under(&learned));
    }
    Some(())
}
