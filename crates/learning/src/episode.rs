//! The policy's environment is a set of indexes, which the policy changes step by step and the benefit network prices.
//!
//! The legal actions are to add an index, to add columns to one, and to drop one. Each is a point in a space of a few
//! features. The actor gives a direction in that space, and the action that lies farthest along it is taken.

use advisor::search::{CandidateId, Problem, Score};
use itertools::Itertools;
use neural::ddpg::{Sizes, Transition};
use rustc_hash::FxHashMap;

use crate::estimator::{PlanQuestion, Prediction};

pub const SIZES: Sizes = Sizes { state: 10, action: 5, hidden: 64 };

/// Gains mostly shrink as the set grows, so only this many of the leading actions are priced again at a time.
const REPRICED: usize = 8;
/// Filling the whole budget costs this much reward. A step pays for its space at once and the last step gets it all
/// back, which leaves the return as it is. Otherwise the critic learns of the space only many steps later, and the
/// actor grabs the largest gain first.
const DEPOSIT: f64 = 1.0;
/// An index is considered for a statement only if, by itself, it brings the cost or the latency below this ratio.
const USEFUL_RATIO: f64 = 0.98;

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// Rewards follow the planner's cost, and only the two adding actions are legal.
    Cost,
    /// Rewards follow latency and the upkeep of writes, and dropping an index is legal too.
    Latency,
}

type Predict<'a> = &'a dyn Fn(&[PlanQuestion]) -> Vec<Prediction>;

/// Holds what all episodes on one workload share.
pub struct World<'a> {
    pub problem: &'a Problem<'a>,
    predict: Predict<'a>,
    /// Each candidate has the statements that it could help, with the prediction for that candidate alone.
    helps: Vec<Vec<(usize, Prediction)>>,
}

/// Describes the mix of statements and the budget that one episode chooses for.
#[derive(Clone)]
pub struct Task {
    pub phase: Phase,
    pub budget_bytes: u64,
    /// Each statement's weight is multiplied by its factor here.
    pub emphasis: Vec<f64>,
}

pub struct EpisodeResult {
    pub members: Vec<CandidateId>,
    /// The members save this share of the workload's weighted time.
    pub reward: f64,
    pub transitions: Vec<Transition>,
}

#[derive(Clone, Default)]
struct EpisodeAction {
    adds: Option<CandidateId>,
    removes: Vec<CandidateId>,
    gain: Score,
    plans: Vec<(usize, Prediction)>,
    /// The price is current if it was computed against the present set.
    is_current: bool,
}

struct Episode<'a> {
    world: &'a World<'a>,
    task: &'a Task,
    members: Vec<CandidateId>,
    plans: Vec<Prediction>,
    score: Score,
    /// The workload takes this much weighted time without new indexes.
    whole: f64,
    /// There is an action to add each candidate that has not been a member, and one to drop each member.
    actions: FxHashMap<CandidateId, EpisodeAction>,
}

impl<'a> World<'a> {
    /// `pairs` are statements, each with a candidate that it could use.
    pub fn new(problem: &'a Problem<'a>, pairs: &[(usize, CandidateId)], predict: Predict<'a>) -> Self {
        let alone = pairs.iter().map(|&(statement, id)| (statement, vec![id])).collect_vec();
        let mut helps = vec![Vec::new(); problem.candidates.len()];
        for (&(statement, id), prediction) in pairs.iter().zip(predict(&alone)) {
            if prediction.ratios.iter().any(|&ratio| ratio < USEFUL_RATIO) {
                helps[id].push((statement, prediction));
            }
        }
        Self { problem, predict, helps }
    }

    /// Returns the space that all worthwhile indexes would take. A larger budget leaves nothing to choose.
    pub fn worthwhile_bytes(&self) -> u64 {
        let task = Task {
            phase: Phase::Cost,
            budget_bytes: u64::MAX,
            emphasis: vec![1.0; self.problem.request.statements.len()],
        };
        let members = self.play(&task, |_| vec![1.0]).members;
        members.iter().map(|&id| self.problem.candidates[id].bytes).sum()
    }

    /// `steer` turns a state into a direction.
    pub fn play(&self, task: &Task, mut steer: impl FnMut(&[f32]) -> Vec<f32>) -> EpisodeResult {
        let deposit = |bytes: i64| DEPOSIT * bytes as f64 / task.budget_bytes.max(1) as f64;
        let mut episode = Episode::new(self, task);
        let mut transitions = Vec::<Transition>::new();
        loop {
            let state = episode.state();
            let direction = steer(&state);
            let Some(action) = episode.farthest(&direction) else { break };
            if let Some(last) = transitions.last_mut() {
                last.next = Some(state.clone());
            }
            let reward = (action.gain.value / episode.whole - deposit(action.gain.bytes)) as f32;
            transitions.push(Transition { state, action: direction, reward, next: None });
            episode.take(action);
        }
        if let Some(last) = transitions.last_mut() {
            last.reward += deposit(episode.score.bytes) as f32;
        }
        EpisodeResult { reward: episode.score.value / episode.whole, members: episode.members, transitions }
    }
}

impl<'a> Episode<'a> {
    fn new(world: &'a World<'a>, task: &'a Task) -> Self {
        let problem = world.problem;
        let weighted_time = |number: usize| task.emphasis[number] * problem.present_value(number);
        let mut episode = Self {
            world,
            task,
            members: Vec::new(),
            plans: vec![Prediction::default(); task.emphasis.len()],
            score: Score::default(),
            whole: (0..problem.weights.len()).map(weighted_time).sum::<f64>().max(1e-9),
            actions: FxHashMap::default(),
        };
        for (id, helps) in world.helps.iter().enumerate() {
            let action = episode.price(Some(id), Vec::new(), helps.clone());
            // A candidate that also slows a statement may pay once another index has taken that statement over.
            let gains = episode.price(
                Some(id),
                Vec::new(),
                helps.iter().filter(|it| it.1.ratios[task.phase as usize] < 1.0).cloned().collect(),
            );
            if gains.gain.pays() {
                episode.actions.insert(id, action);
            }
        }
        episode
    }

    fn price(
        &self,
        adds: Option<CandidateId>,
        removes: Vec<CandidateId>,
        plans: Vec<(usize, Prediction)>,
    ) -> EpisodeAction {
        let (problem, mut gain) = (self.world.problem, Score::default());
        for (statement, plan) in &plans {
            let time = problem.request.statements[*statement].price.time;
            let [before, after] = [&self.plans[*statement], plan]
                .map(|it| problem.score_of_plan(*statement, time * it.ratios[self.task.phase as usize]));
            gain.add(after.since(before), self.task.emphasis[*statement]);
        }
        for (&id, sign) in adds.iter().map(|id| (id, 1.0)).chain(removes.iter().map(|id| (id, -1.0))) {
            let candidate = &problem.candidates[id];
            gain.add(
                Score { surplus: -candidate.min_benefit, bytes: candidate.bytes as i64, ..Score::default() },
                sign,
            );
        }
        if let Some(&id) = adds.iter().chain(&removes).next()
            && self.task.phase == Phase::Latency
        {
            let table = problem.candidates[id].table;
            let before = self.members.iter().copied().filter(|&it| problem.candidates[it].table == table).collect_vec();
            let after = before.iter().copied().filter(|it| !removes.contains(it)).chain(adds).collect_vec();
            gain.upkeep = problem.upkeep(table, &after) - problem.upkeep(table, &before);
            gain.value -= gain.upkeep;
        }
        EpisodeAction { adds, removes, gain, plans, is_current: true }
    }

    /// Prices these actions again under the present set, by asking the network.
    fn reprice(&mut self, ids: &[CandidateId]) {
        let (candidates, helps) = (&self.world.problem.candidates, &self.world.helps);
        let covers = |wider: CandidateId, id: CandidateId| candidates[wider].index.covers(&candidates[id].index);
        let changes = ids.iter().map(|&id| match self.members.contains(&id) {
            true => (None, vec![id]),
            false => (Some(id), self.members.iter().copied().filter(|&member| covers(id, member)).collect_vec()),
        });
        let with_questions = changes.map(|(adds, removes)| {
            let affected = adds.iter().chain(&removes).flat_map(|&id| helps[id].iter().map(|it| it.0));
            let loses = |statement: usize| self.plans[statement].uses.iter().any(|id| removes.contains(id));
            let question = |statement: usize| {
                // A plan that keeps its indexes has already turned the other members down.
                let could_use =
                    |id: &&CandidateId| helps[**id].iter().any(|it| it.0 == statement) && !removes.contains(id);
                let kept = if loses(statement) {
                    self.members.iter().filter(could_use).copied().collect()
                } else {
                    self.plans[statement].uses.clone()
                };
                (statement, kept.into_iter().chain(adds).sorted().collect_vec())
            };
            let affected =
                affected.sorted().dedup().filter(|&it| self.task.emphasis[it] > 0.0 && (adds.is_some() || loses(it)));
            let questions = affected.map(question).collect_vec();
            (adds, removes, questions)
        });
        let changes = with_questions.collect_vec();
        let questions = changes.iter().flat_map(|change| change.2.iter().cloned()).collect_vec();
        let mut answers = (self.world.predict)(&questions).into_iter();
        for (&id, (adds, removes, questions)) in ids.iter().zip(changes) {
            let is_new = |(statement, plan): &(usize, Prediction)| {
                adds.is_some_and(|id| plan.uses.contains(&id))
                    || self.plans[*statement].uses.iter().any(|id| removes.contains(id))
            };
            let plans = questions.iter().map(|it| it.0).zip(answers.by_ref()).filter(is_new).collect();
            let action = self.price(adds, removes, plans);
            self.actions.insert(id, action);
        }
    }

    fn is_legal(&self, action: &EpisodeAction) -> bool {
        let is_worthwhile = match action.adds {
            Some(_) => action.gain.pays(),
            None => self.task.phase == Phase::Latency && !Score::default().since(action.gain).pays(),
        };
        is_worthwhile && self.score.bytes + action.gain.bytes <= self.task.budget_bytes.min(i64::MAX as u64) as i64
    }

    fn features(&self, action: &EpisodeAction) -> [f64; SIZES.action] {
        let share = |part: f64, whole: f64| (part.abs() / whole.max(1e-9)).clamp(1e-6, 1e3).ln();
        let EpisodeAction { gain, adds, removes, .. } = action;
        [
            share(gain.value, self.whole),
            share(gain.bytes as f64, self.task.budget_bytes as f64),
            gain.upkeep / gain.milliseconds.abs().max(gain.upkeep.abs()).max(1e-9),
            f64::from(adds.is_some() && !removes.is_empty()),
            f64::from(adds.is_none()),
        ]
    }

    fn farthest(&mut self, direction: &[f32]) -> Option<EpisodeAction> {
        loop {
            // A member's benefit can also fall, and an index that did not fit may now replace a member.
            let is_open = |(id, it): &(&CandidateId, &EpisodeAction)| {
                self.is_legal(it)
                    || !it.is_current
                        && (it.gain.pays()
                            || self.members.contains(id)
                            || it.plans.iter().any(|plan| plan.1.ratios[1] > 1.0))
            };
            let reach = |it: &EpisodeAction| {
                self.features(it).iter().zip(direction).map(|(a, &b)| a * f64::from(b)).sum::<f64>()
            };
            let ranked = self.actions.iter().filter(is_open).map(|(&id, it)| (reach(it), id));
            let leaders = ranked
                .k_largest_by(REPRICED, |a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)))
                .map(|it| it.1)
                .collect_vec();
            if self.actions[leaders.first()?].is_current {
                return self.actions.remove(&leaders[0]);
            }
            self.reprice(&leaders.into_iter().filter(|id| !self.actions[id].is_current).collect_vec());
        }
    }

    fn take(&mut self, action: EpisodeAction) {
        let (candidates, helps) = (&self.world.problem.candidates, &self.world.helps);
        let mut is_changed = vec![false; self.plans.len()];
        for (statement, plan) in action.plans {
            (self.plans[statement], is_changed[statement]) = (plan, true);
        }
        self.members.retain(|id| !action.removes.contains(id));
        self.members.extend(action.adds);
        self.score.add(action.gain, 1.0);
        let table = action.adds.iter().chain(&action.removes).map(|&id| candidates[id].table).next();
        let is_covered =
            |id: CandidateId| action.adds.is_some_and(|new| candidates[new].index.covers(&candidates[id].index));
        self.actions.retain(|&id, _| !is_covered(id));
        for (&id, other) in &mut self.actions {
            other.is_current &= Some(candidates[id].table) != table && !helps[id].iter().any(|it| is_changed[it.0]);
        }
        if let Some(id) = action.adds
            && self.task.phase == Phase::Latency
        {
            self.actions.insert(id, EpisodeAction::default());
        }
    }

    fn state(&self) -> Vec<f32> {
        let budget = self.task.budget_bytes.max(1) as f64;
        let legal = self.actions.values().filter(|it| it.adds.is_some() && self.is_legal(it)).collect_vec();
        let left = (budget - self.score.bytes as f64).max(1.0);
        let best = |merit: fn(Score) -> f64| {
            legal
                .iter()
                .map(|it| it.gain)
                .max_by(|a, b| merit(*a).total_cmp(&merit(*b)).then(a.bytes.cmp(&b.bytes)))
                .unwrap_or_default()
        };
        let (largest, densest) = (best(|it| it.value), best(Score::density));
        let wanted = legal.iter().map(|it| it.gain.bytes).sum::<i64>() as f64;
        let log = |value: f64| value.clamp(1e-4, 1e4).ln() / 5.0;
        let state = [
            left / budget,
            self.score.value / self.whole,
            largest.value / self.whole,
            largest.bytes as f64 / left,
            densest.value / self.whole,
            densest.bytes as f64 / left,
            log(densest.density() * left / self.whole),
            log(wanted / left),
            log(1.0 + legal.len() as f64),
            f64::from(self.task.phase == Phase::Latency),
        ];
        state.map(|it| it as f32).to_vec()
    }
}
