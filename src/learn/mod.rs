//! Training a database's index model, and keeping it.

mod measure;
pub mod models;

use advisor::search::{self, CandidateId, TrainingSet};
use learning::history::{Outline, PlanHistory, Signature};
use learning::training::TrainingInput;
use learning::{Loaded, Model};
use neural::job::{Checkpoint, Job, Subject};
use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;

use crate::advise::{AdviceRequest, AdvisorSession, CandidateFilter, WhatIfPlanner};
use crate::pg;
use crate::pg::report::Message;
use crate::pg::sandbox::PgResult;
use crate::{settings, trainer};
use measure::Stopwatch;

/// Trains from the last weights, and stores the result. Also returns the device.
pub fn train(request: AdviceRequest, is_to_measure: bool) -> PgResult<(Model, String)> {
    let (mut session, _) = AdvisorSession::of(request)?;
    let ((mut model, seed), budget_bytes) = (start_on(&session)?, session.budget_bytes);
    let stopwatch = if is_to_measure { Some(Stopwatch::start(&session.workload, &mut model.history)?) } else { None };
    let job = prepare(&mut session, model, seed, |planner, training_set, history| {
        Message::plain(format!("drew {} what-if samples", training_set.samples.len())).notice();
        stopwatch.iter().try_for_each(|it| it.time_sets(planner, training_set, budget_bytes, seed, history))
    })?;
    let trained = trainer::wait_for(job)?;
    let mut model = model_in(&trained)?;
    if let Some(stopwatch) = stopwatch {
        stopwatch.rule_out_slowdowns(&mut session, &mut model)?;
    }
    models::store(&model, &trained.place)?;
    Ok((model, trained.place))
}

pub fn model_in(checkpoint: &Checkpoint) -> PgResult<Model> {
    Ok(Loaded::from_bytes(&checkpoint.state).map_err(trainer::unusable)?.model)
}

/// The last model, having met these statements, and a seed.
pub fn start_on<P>(session: &AdvisorSession<P>) -> PgResult<(Model, u64)> {
    let seed = trainer::seed()?;
    let mut model = models::load()?.map_or_else(|| Model::untrained(seed), |loaded| loaded.model);
    model.history.meet(&session.workload.statements);
    Ok((model, seed))
}

/// Draws what-if samples. `add_timings` then gets the planner that has their candidates.
pub fn prepare<P: CandidateFilter>(
    session: &mut AdvisorSession<P>,
    mut model: Model,
    seed: u64,
    add_timings: impl FnOnce(&mut WhatIfPlanner, &TrainingSet, &mut PlanHistory) -> PgResult<()>,
) -> PgResult<Job> {
    session.workload.statements.iter_mut().for_each(|it| model.history.annotate(it, &Signature::of(it)));
    let (request, mut planner) = session.open();
    let training_set = search::training_set(request, &mut planner, seed);
    if training_set.samples.iter().all(|sample| sample.plan.uses.is_empty()) {
        let fault = "there is nothing to learn: no statement would use a new index";
        return Err(Message::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, fault)
            .hint("Let the application run for a while, or pass statements in \"queries\"."));
    }
    model.history.note_plans(&training_set.problem(request), &training_set);
    add_timings(&mut planner, &training_set, &mut model.history)?;
    let input = TrainingInput {
        statements: request.statements.to_vec(),
        existing: request.existing.to_vec(),
        incumbents: request.incumbents.to_vec(),
        budget_bytes: request.budget_bytes,
        training_set,
    };
    Ok(Job::new(Subject::Indexes, &input, model.to_bytes(), settings::device(), seed))
}

/// The statement's plan with these candidates, if it uses any.
pub fn outline(
    planner: &mut WhatIfPlanner,
    statement: usize,
    signature: &Signature,
    set: &[CandidateId],
) -> Option<Outline> {
    pg::check_for_interrupts();
    let described = &planner.workload.statements[statement];
    let usable: Vec<_> = set.iter().copied().filter(|&id| described.may_use(planner.index(id))).collect();
    let plan = planner.plan_uncorrected(statement, &usable).map(|it| it.plan).filter(|it| !it.uses.is_empty())?;
    Some(signature.outline(plan.uses.iter().map(|&id| planner.index(id)).map(|it| (it.table, it.digest())), plan.price))
}
