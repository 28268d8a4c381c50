//! Fits the policy to a channel's deliveries, with DDPG on simulated replays of them.
//!
//! The state is an item's level and size, and the action its rank. The reward falls with the item's own weighted wait
//! and with the wait that it imposes on others. It is taken against the same replay without exploration, which cancels
//! most of what the arrivals add to it.

use burn::prelude::Backend;
use burn::tensor::backend::AutodiffBackend;
use fastrand::Rng;
use itertools::Itertools;
use neural::Cpu;
use neural::ddpg::{Agent, Policy, Saved, Sizes, Transition};
use neural::job::{FORMAT, Job, Round, RoundCallback};
use serde::{Deserialize, Serialize};
use traffic::Microseconds;

use crate::bucket::{STEPS, STEPS_TO_DOUBLE, step_of};
use crate::journal::Delivery;
use crate::order::slot;
use crate::simulation::{Progress, Set, Waits};
use crate::{ChannelModel, DispatchOrder, Level, Rank, Rule};

pub const SET_ITEMS: usize = 200;
/// Training needs one set to train on and one to hold out.
pub const LEAST_DELIVERIES: usize = 2 * SET_ITEMS;
pub const MOST_DELIVERIES: usize = 20 * SET_ITEMS;

const SIZES: Sizes = Sizes { state: 2, action: 1, hidden: 32 };
const ROUNDS: usize = 60;
const EPISODES: usize = 10;
const STEPS_A_ROUND: usize = 60;
const BATCH: usize = 256;
const REPLAY: usize = 8192;
/// This share of the items in an episode try a rank at random.
const EXPLORING: f32 = 0.4;
/// This penalty draws all ranks towards the middle alike. Otherwise the critic's first guess can drive the actor to an
/// end for good.
const RESTRAINT: f32 = 0.4;

/// The policy takes over when its wait is below this share of the best rule's.
const CLEAR_WIN: f64 = 0.99;
/// A level with less than this share of the items is too rare to learn.
const RARE: f64 = 0.01;

/// A recording is a training job's input.
#[derive(Serialize, Deserialize)]
pub struct Recording {
    /// There must be at least `LEAST_DELIVERIES`.
    pub deliveries: Vec<Delivery>,
    pub max_wait: Microseconds,
}

/// Reports a `ChannelModel` as the last state. Returns `None` if training diverged.
pub fn train<B: AutodiffBackend>(job: &Job, device: &B::Device, report: RoundCallback) -> Option<()> {
    let Recording { mut deliveries, max_wait } = FORMAT.decode(&job.input).ok()?;
    let trained_until = deliveries.iter().map(Delivery::ended_at).max()?;
    onto_one_link(&mut deliveries, trained_until);
    let sets = deliveries.rchunks_exact(SET_ITEMS).rev().map(|items| Set { items, max_wait }).collect_vec();
    let (seen, held_out) = sets.split_at(sets.len() / 2);
    let policy = fit::<B>(seen, job.seed, device)?;

    let wait = |order: &DispatchOrder| Waits::over(held_out, |set| set.under(order)).weighted();
    let model = choose(policy, wait, trained_until)?;
    report(Round::new("training a channel's policy", 1, 1), model.to_bytes());
    Some(())
}

/// Scales the times down to fit one link, because consumers side by side spend more time between them than has passed.
fn onto_one_link(deliveries: &mut [Delivery], end: Microseconds) {
    deliveries.sort_by_key(|it| it.sent_at);
    let passed = (end - deliveries[0].sent_at) as f32 / 1e6;
    let busy = deliveries.iter().map(|it| it.seconds).sum::<f32>();
    for delivery in deliveries {
        delivery.seconds *= (passed / busy).min(1.0);
    }
}

/// Returns the policy that does best on these sets, among those that training passes through.
pub fn fit<B: AutodiffBackend>(sets: &[Set], seed: u64, device: &B::Device) -> Option<DispatchOrder> {
    let encoding = StateEncoding::of(sets)?;
    let mut random = Rng::with_seed(seed);
    let mut agent = Agent::<B>::new(SIZES, &first_weights(seed), 0.0, REPLAY, device)?;
    let round = |_| {
        let actions = encoding.actions(&agent.save())?;
        let places = places(sets, &actions);
        for _ in 0..EPISODES {
            agent.remember(&episode(*random.choice(sets)?, &encoding, &places, &mut random));
        }
        for _ in 0..STEPS_A_ROUND {
            agent.learn(BATCH, &mut random);
        }
        let order = DispatchOrder::Learned(actions);
        Some((Waits::over(sets, |set| set.under(&order)).weighted(), order))
    };
    (0..ROUNDS).map_while(round).min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, order)| order)
}

/// Returns the policy that `fit` starts from.
pub fn untrained(sets: &[Set], seed: u64) -> Option<DispatchOrder> {
    StateEncoding::of(sets)?.actions(&first_weights(seed)).map(DispatchOrder::Learned)
}

fn first_weights(seed: u64) -> Saved {
    Cpu::seed(&Default::default(), seed);
    SIZES.untrained()
}

/// Only the order of the actions counts, so they could crowd at one end, where exploring says nothing. Each action is
/// therefore played as its place among those of all items, from -1 to 1.
fn places(sets: &[Set], actions: &[f32]) -> Vec<f32> {
    let items = sets.iter().flat_map(|set| set.items).filter(|it| it.level != Level::ALARM);
    let all = items.map(|it| actions[slot(it.level, step_of(it.bytes))]).sorted_by(f32::total_cmp).collect_vec();
    let place = |action: &f32| all.partition_point(|it| it < action) + all.partition_point(|it| it <= action);
    actions.iter().map(|action| place(action) as f32 / all.len().max(1) as f32 - 1.0).collect()
}

/// Alarms have no rank to learn.
fn episode(set: Set, encoding: &StateEncoding, actions: &[f32], random: &mut Rng) -> Vec<Transition> {
    let explore = |item: &Delivery| {
        let own = actions[slot(item.level, step_of(item.bytes))];
        if item.level != Level::ALARM && random.f32() < EXPLORING { Some(2.0 * random.f32() - 1.0 - own) } else { None }
    };
    let noise = set.items.iter().map(explore).collect_vec();
    let action = |level: Level, step: usize, noise: f32| (actions[slot(level, step)] + noise).clamp(-1.0, 1.0);
    let play = |is_exploring: bool| {
        let noise_of = |number: usize| if is_exploring { noise[number] } else { None };
        set.ranked(|number, bucket, _| match (set.items[number].level, noise_of(number)) {
            (Level::ALARM, _) => DispatchOrder::default().rank(Level::ALARM, bucket),
            (level, noise) => Rank::Ordinary(action(level, bucket.step(), noise.unwrap_or(0.0))),
        })
    };
    let (calm, explored) = (play(false), play(true));
    let usual_wait = calm.iter().map(|it| it.waited).sum::<f64>() / calm.len() as f64;
    let usual_queue =
        calm.iter().map(|it| it.imposed).sum::<f64>() / set.items.iter().map(|it| f64::from(it.seconds)).sum::<f64>();
    let transition = |(number, item): (usize, &Delivery)| {
        let cost = |progress: &[Progress]| item.level.weight() * progress[number].waited + progress[number].imposed;
        // Items of any size and level then count about alike.
        let scale = item.level.weight() * usual_wait + f64::from(item.seconds) * usual_queue;
        let step = step_of(item.bytes);
        let noise = noise[number]?;
        let gain = cost(&calm) - cost(&explored);
        (scale > 0.0).then(|| Transition {
            state: encoding.state(item.level, step),
            action: vec![action(item.level, step, noise)],
            reward: (gain / scale).clamp(-3.0, 3.0) as f32 - RESTRAINT * action(item.level, step, noise).powi(2),
            next: None,
        })
    };
    set.items.iter().enumerate().filter_map(transition).collect()
}

/// Records the levels and sizes that the policy has seen on a channel. The policy is not asked about any others.
struct StateEncoding {
    levels: Vec<Level>,
    steps: (usize, usize),
}

impl StateEncoding {
    fn of(sets: &[Set]) -> Option<Self> {
        let items = sets.iter().flat_map(|set| set.items);
        let counts = items.clone().counts_by(|it| it.level);
        let is_common =
            |level: &Level| counts.get(level).is_some_and(|&n| n as f64 >= RARE * items.clone().count() as f64);
        let levels = Level::ALL[1..].iter().copied().filter(is_common).collect();
        Some(Self { levels, steps: items.map(|it| step_of(it.bytes)).minmax().into_option()? })
    }

    /// A level that the policy has not seen is treated as the nearest seen one, at a size that makes up for the weight.
    fn state(&self, level: Level, step: usize) -> Vec<f32> {
        let known = self.levels.iter().copied().min_by_key(|it| it.place().abs_diff(level.place())).unwrap_or(level);
        let (least, most) = self.steps;
        let step = (step + STEPS_TO_DOUBLE * level.place()).saturating_sub(STEPS_TO_DOUBLE * known.place());
        let size = (step.clamp(least, most) - least) as f32 / (most - least).max(STEPS_TO_DOUBLE) as f32;
        vec![f32::from(known.number()) - 3.5, 4.0 * size - 2.0]
    }

    /// Returns the action for each level, at each step of size. Where the policy sees no difference, the level decides.
    fn actions(&self, weights: &Saved) -> Option<Vec<f32>> {
        let policy = Policy::new(SIZES, weights)?;
        let act =
            |(level, step): (Level, usize)| policy.act(&self.state(level, step))[0] + 1e-4 * f32::from(level.number());
        let mut actions = Level::ALL.into_iter().cartesian_product(0..STEPS).map(act).collect_vec();
        // Within a priority class the smaller item goes first in any case, and the ranks must agree with that.
        for level in actions.chunks_mut(STEPS) {
            for step in 1..STEPS {
                level[step] = level[step].max(level[step - 1] + 1e-5);
            }
        }
        Some(actions)
    }
}

fn choose(
    policy: DispatchOrder,
    wait: impl Fn(&DispatchOrder) -> f64,
    trained_until: Microseconds,
) -> Option<ChannelModel> {
    let rules = Rule::ALL.map(|rule| (rule, wait(&DispatchOrder::Fixed(rule))));
    let (best_rule, rule_wait) = rules.into_iter().min_by(|a, b| a.1.total_cmp(&b.1))?;
    let policy_wait = wait(&policy);
    let order = if policy_wait < CLEAR_WIN * rule_wait { policy } else { DispatchOrder::Fixed(best_rule) };
    Some(ChannelModel { order, best_rule, rule_wait, policy_wait, trained_until })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_policy_takes_over_only_after_a_clear_win() {
        let best = Rule::ALL[1];
        let in_force = |policy_wait: f64| {
            let wait = |order: &DispatchOrder| match order {
                DispatchOrder::Learned(_) => policy_wait,
                DispatchOrder::Fixed(rule) if *rule == best => 1.0,
                DispatchOrder::Fixed(_) => 2.0,
            };
            choose(DispatchOrder::Learned(Default::default()), wait, 0).expect("there are rules").order.name()
        };
        assert_eq!([0.9, 0.995, 1.5].map(in_force), ["learned", best.name(), best.name()]);
    }
}
