//! Trains a database's index model, and stores it.

mod measure;
pub mod models;

use advisor::search::{self, CandidateId, TrainingSet};
use learning::history::{Outline, Signature};
use learning::training::TrainingInput;
use learning::{Loaded, Model};
use neural::job::{Checkpoint, Job, Subject};
use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;

use crate::advise::{AdviceRequest, AdvisorSession, CandidateFilter, WhatIfPlanner};
use crate::pg;
use crate::pg::report::Message;
use crate::pg::sandbox::PgResult;
use crate::{settings, trainer};
use measure::StatementTimer;

/// Trains from the last weights, and stores the result. Also returns the device.
pub fn train(request: AdviceRequest, is_to_measure: bool) -> PgResult<(Model, String)> {
    let last = models::load()?;
    let (mut session, _) = AdvisorSession::of(request, last.as_ref())?;
    let (mut model, seed) = start_on(&session, last)?;
    let budget_bytes = session.budget_bytes;
    let timer = if is_to_measure { Some(StatementTimer::start(&session.workload, &mut model)?) } else { None };
    let job = prepare(&mut session, model, seed, |planner, training_set, model| {
        Message::plain(format!("drew {} what-if samples", training_set.samples.len())).notice();
        if let Some(timer) = &timer {
            timer.time_sets(planner, training_set, budget_bytes, seed, model)?;
        }
        Ok(())
    })?;
    let trained = trainer::wait_for(job)?;
    let mut model = model_in(&trained)?;
    if let Some(timer) = timer {
        timer.rule_out_slowdowns(&mut session, &mut model)?;
    }
    models::store(&model, &trained.place)?;
    Ok((model, trained.place))
}

pub fn model_in(checkpoint: &Checkpoint) -> PgResult<Model> {
    Ok(Loaded::from_bytes(&checkpoint.state).map_err(trainer::unusable)?.model)
}

/// Returns the last model, or an untrained one, with the session's statements registered in its history. Also returns a
/// seed.
pub fn start_on<P>(session: &AdvisorSession<P>, last: Option<Loaded>) -> PgResult<(Model, u64)> {
    let seed = trainer::seed()?;
    let mut model = last.map_or_else(|| Model::untrained(seed), |loaded| loaded.model);
    model.history.register(&session.workload.statements);
    Ok((model, seed))
}

/// Draws what-if samples and makes a job of them. `add_timings` gets the planner that holds the samples' candidates.
pub fn prepare<P: CandidateFilter>(
    session: &mut AdvisorSession<P>,
    mut model: Model,
    seed: u64,
    add_timings: impl FnOnce(&mut WhatIfPlanner, &TrainingSet, &mut Model) -> PgResult<()>,
) -> PgResult<Job> {
    let signatures: Vec<_> = session.workload.statements.iter().map(Signature::of).collect();
    model.history.annotate(&mut session.workload.statements, &signatures);
    let (request, mut planner) = session.open();
    let training_set = search::training_set(request, &mut planner, seed);
    if training_set.samples.iter().all(|sample| sample.plan.uses.is_empty()) {
        let fault = "there is nothing to learn: no statement would use a new index";
        return Err(Message::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, fault)
            .hint("Let the application run for a while, or pass statements in \"queries\"."));
    }
    model.history.store_plans(&training_set.problem(request), &training_set, &signatures);
    add_timings(&mut planner, &training_set, &mut model)?;
    let input = TrainingInput {
        statements: request.statements.to_vec(),
        existing: request.existing.to_vec(),
        incumbents: request.incumbents.to_vec(),
        budget_bytes: request.budget_bytes,
        training_set,
    };
    Ok(Job::new(Subject::Indexes, &input, model.to_bytes(), settings::device(), seed))
}

/// Returns the statement's plan with these candidates, or `None` if the plan uses none of them.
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
