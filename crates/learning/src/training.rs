//! Trains an index model in rounds. First the benefit network learns the planner's answers. Then the policy learns
//! against that network, by cost and then by latency. Each round leaves a checkpoint to resume from.

use std::ops::Range;

use advisor::Index;
use advisor::search::{Existing, Problem, Request, TrainingSet, WhatIfSample};
use advisor::workload::Statement;
use burn::optim::{AdamConfig, GradientsParams, Optimizer};
use burn::tensor::Tensor;
use burn::tensor::backend::AutodiffBackend;
use fastrand::Rng;
use itertools::Itertools;
use neural::Weights;
use neural::ddpg::{Agent, Policy};
use neural::job::{FORMAT, Job, Round, RoundCallback};
use serde::{Deserialize, Serialize};

use crate::benefit::{Network, WORST_RATIO};
use crate::episode::{Phase, SIZES, Task, World};
use crate::estimator::{Estimator, Inputs, PlanQuestion};
use crate::history::Signature;

use crate::{Ablation, Accuracy, BoundModel, Loaded, Model};

const BENEFIT_ROUNDS: usize = 10;
const ROUNDS_A_PHASE: usize = 5;
const ROUNDS: usize = BENEFIT_ROUNDS + 2 * ROUNDS_A_PHASE;

const BATCH: usize = 128;
/// The benefit network sees each sample this many times, as long as the number of steps stays within `STEPS`.
const EPOCHS: usize = 100;
const STEPS: Range<usize> = 500..8000;
const RATE: f64 = 3e-3;
/// One what-if sample in this many is held out, so that the benefit network's accuracy is measured on samples that it
/// has not seen.
const HELD_OUT: usize = 10;

/// A round of the policy has this many turns. Each turn plays some steps, and learns from as many batches.
const TURNS: usize = 5;
const STEPS_A_TURN: usize = 250;
const MOST_EPISODES_A_TURN: usize = 50;
const DISCOUNT: f64 = 0.99;
const REPLAY: usize = 20_000;
const EXPLORATION: f32 = 0.8;
/// The best actor of a phase is chosen on a number of test tasks within this range.
const TEST_TASKS: std::ops::RangeInclusive<usize> = 4..=60;
/// The number of test tasks is this value divided by the number of candidates, since a small problem's episodes are
/// short and differ more.
const TEST_COST: usize = 15_000;

/// Holds the input of a job, whose state is a `Model`.
#[derive(Serialize, Deserialize)]
pub struct TrainingInput {
    pub statements: Vec<Statement>,
    pub existing: Vec<Existing>,
    pub incumbents: Vec<Index>,
    pub budget_bytes: u64,
    pub training_set: TrainingSet,
}

fn round(number: usize) -> Round {
    let stage = match number.checked_sub(BENEFIT_ROUNDS + 1).map(|rounds| rounds / ROUNDS_A_PHASE) {
        None => "training the benefit network",
        Some(0) => "training the policy on cost",
        Some(_) => "training the policy on latency",
    };
    Round::new(stage, number, ROUNDS)
}

/// Returns `None` if there is nothing to learn from, or training diverged.
pub fn train<B: AutodiffBackend>(job: &Job, device: &B::Device, report: RoundCallback) -> Option<()> {
    let TrainingInput { mut statements, existing, incumbents, budget_bytes, training_set } =
        FORMAT.decode(&job.input).ok()?;
    let mut model = Loaded::from_bytes(&job.start.state).ok()?.model;
    let rounds_done = job.start.round.number;
    let report = &mut |model: &Model, number| report(round(number), model.to_bytes());
    let signatures = statements.iter().map(Signature::of).collect_vec();
    model.history.annotate(&mut statements, &signatures);
    let request = Request { statements: &statements, existing: &existing, incumbents: &incumbents, budget_bytes };
    let problem = training_set.problem(request);
    let mut random = Rng::with_seed(job.seed);
    let mut samples = training_set.samples.iter().collect_vec();
    random.shuffle(&mut samples);
    let (held_out, samples) = samples.split_at(samples.len() / HELD_OUT);

    if rounds_done == 0 {
        model.curves = Default::default();
        model.learn_latency::<B>(&mut random, device);
    }
    let rounds = rounds_done..BENEFIT_ROUNDS;
    fit::<B>(&problem, samples, rounds, &mut model, &mut random, device, report)?;
    let bound_model = BoundModel::with_signatures(model.clone().load()?, signatures, Ablation::Nothing);
    let estimator = Estimator::new(&bound_model, &problem)?;
    model.accuracy = accuracy(&problem, &estimator, held_out);

    let predict = |questions: &[PlanQuestion]| estimator.predict(questions);
    let world = World::new(&problem, &estimator.inputs.pairs, &predict);
    let budget = budget_bytes.min(world.worthwhile_bytes());
    let mut agent = Agent::<B>::new(SIZES, &model.policy, DISCOUNT, REPLAY, device)?;
    for (phase, first) in [(Phase::Cost, BENEFIT_ROUNDS), (Phase::Latency, BENEFIT_ROUNDS + ROUNDS_A_PHASE)] {
        let count = (TEST_COST / problem.candidates.len()).clamp(*TEST_TASKS.start(), *TEST_TASKS.end());
        let tests = (0..count).map(|_| task(&problem, budget, phase, &mut random)).collect_vec();
        let merit =
            |policy: &Policy| tests.iter().map(|it| world.play(it, |state| policy.act(state)).reward).sum::<f64>();
        let mut best = merit(&Policy::new(SIZES, &model.policy)?);
        for round in rounds_done.max(first)..first + ROUNDS_A_PHASE {
            for _ in 0..TURNS {
                explore(&world, budget, phase, &mut agent, &mut random)?;
            }
            let saved = agent.save();
            let reached = merit(&Policy::new(SIZES, &saved)?);
            model.curves.rewards.push(reached / tests.len() as f64);
            if reached >= best {
                (best, model.policy) = (reached, saved);
            }
            report(&model, round + 1);
        }
    }
    Some(())
}

fn fit<B: AutodiffBackend>(
    problem: &Problem,
    samples: &[&WhatIfSample],
    rounds: Range<usize>,
    model: &mut Model,
    random: &mut Rng,
    device: &B::Device,
    report: &mut dyn FnMut(&Model, usize),
) -> Option<()> {
    let inputs = Inputs::<B>::of(problem, device)?;
    let with_rows = samples
        .iter()
        .map(|&it| (it, inputs.rows(it.statement, &it.offered)))
        .filter(|it| !it.1.is_empty())
        .collect_vec();
    let by_length = with_rows.iter().into_group_map_by(|it| it.1.len());
    let steps = (with_rows.len() * EPOCHS / BATCH).clamp(STEPS.start, STEPS.end) / BENEFIT_ROUNDS;
    let mut network = model.benefit.load(Network::<B>::new(device))?;
    let mut optimizer = AdamConfig::new().init();
    for round in rounds {
        let mut losses = Tensor::<B::InnerBackend, 1>::zeros([1], device);
        for step in 0..steps {
            let length = random.choice(&with_rows)?.1.len();
            let batch = (0..BATCH).filter_map(|_| random.choice(&by_length[&length]).copied()).collect_vec();
            let statements = batch.iter().map(|it| it.0.statement).sorted().dedup().collect_vec();
            let encoded =
                network.statements(inputs.tokens.clone().select(0, neural::rows(statements.iter().copied(), device)));
            let places =
                batch.iter().flat_map(|it| vec![statements.partition_point(|&other| other < it.0.statement); length]);
            let features =
                inputs.features.clone().select(0, neural::rows(batch.iter().flat_map(|it| it.1.clone()), device));
            let output = network.sets(network.pairs(features, encoded.select(0, neural::rows(places, device))), length);

            let ratios = batch.iter().flat_map(|it| ratios(problem, it.0).map(|ratio| ratio.ln() as f32)).collect();
            let hits = batch
                .iter()
                .flat_map(|(it, rows)| rows.iter().map(|&row| f32::from(it.plan.uses.contains(&inputs.pairs[row].1))));
            let loss = output.loss(
                neural::tensor(ratios, [BATCH, 2], device),
                neural::tensor(hits.collect(), [BATCH, length], device),
            );
            let left = 1.0 - (round * steps + step) as f64 / (BENEFIT_ROUNDS * steps) as f64;
            let gradients = GradientsParams::from_grads(loss.backward(), &network);
            losses = losses + loss.inner();
            network = optimizer.step(RATE * left, network, gradients);
        }
        model.benefit = Weights::of(&network);
        model.curves.losses.push(f64::from(neural::read(losses)[0]) / steps as f64);
        report(model, round + 1);
    }
    Some(())
}

fn ratios(problem: &Problem, sample: &WhatIfSample) -> [f64; 2] {
    sample.plan.price.ratios_to(problem.request.statements[sample.statement].price)
}

fn accuracy(problem: &Problem, estimator: &Estimator, samples: &[&WhatIfSample]) -> Accuracy {
    let predictions = estimator.predict(&samples.iter().map(|it| (it.statement, it.offered.clone())).collect_vec());
    let both = || samples.iter().zip(&predictions);
    let error: f64 = both()
        .map(|(it, predicted)| (ratios(problem, it)[0].min(WORST_RATIO) - predicted.ratios[0].min(WORST_RATIO)).abs())
        .sum();
    let hits = both().map(|(it, predicted)| [!it.plan.uses.is_empty(), !predicted.uses.is_empty()]).collect_vec();
    let agreed = hits.iter().filter(|it| **it == [true; 2]).count();
    let claimed = hits.iter().flatten().filter(|&&it| it).count();
    Accuracy {
        samples: samples.len(),
        cost_error: error / samples.len().max(1) as f64,
        hit_f1: 2.0 * agreed as f64 / claimed.max(1) as f64,
    }
}

/// Draws another mix of the same statements and another budget, so that the policy learns how to choose and does not
/// memorize one choice.
fn task(problem: &Problem, budget: u64, phase: Phase, random: &mut Rng) -> Task {
    let (presence, tightness) = (0.4 + 0.6 * random.f64(), (random.f64() * 3.0 - 2.0).exp2());
    let emphasis = |_| if random.f64() < presence { (random.f64() * 6.0 - 3.0).exp2() } else { 0.0 };
    let emphasis = problem.request.statements.iter().map(emphasis).collect();
    Task { phase, budget_bytes: (budget as f64 * tightness) as u64, emphasis }
}

fn explore<B: AutodiffBackend>(
    world: &World,
    budget: u64,
    phase: Phase,
    agent: &mut Agent<B>,
    random: &mut Rng,
) -> Option<()> {
    let policy = Policy::new(SIZES, &agent.save())?;
    let mut transitions = Vec::new();
    for _ in 0..MOST_EPISODES_A_TURN {
        let task = task(world.problem, budget, phase, random);
        let spread = EXPLORATION * 2.0 * random.f32();
        let with_noise = |part: f32, random: &mut Rng| (part + spread * (random.f32() * 2.0 - 1.0)).clamp(-1.0, 1.0);
        transitions.extend(
            world
                .play(&task, |state| policy.act(state).into_iter().map(|it| with_noise(it, random)).collect())
                .transitions,
        );
        if transitions.len() >= STEPS_A_TURN {
            break;
        }
    }
    agent.remember(&transitions);
    (0..STEPS_A_TURN).for_each(|_| drop(agent.learn(BATCH, random)));
    Some(())
}
