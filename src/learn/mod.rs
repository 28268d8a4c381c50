//! Training a database's index model, and keeping it.

mod measure;
pub mod models;

use advisor::search::{self, CandidateId, Lessons};
use learning::experience::{Experience, Outline, Signature};
use learning::training::Course;
use learning::{Loaded, Model};
use neural::job::{Checkpoint, Job, Subject};
use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;

use crate::advise::{Oracle, Order, Policy, Study};
use crate::pg;
use crate::pg::report::Message;
use crate::pg::sandbox::Outcome;
use crate::{settings, trainer};
use measure::Stopwatch;

/// Trains from the last weights, and stores the result. Also returns the device.
pub fn train(order: Order, is_to_measure: bool) -> Outcome<(Model, String)> {
    let (mut study, _) = Study::of(order)?;
    let ((mut model, seed), budget_bytes) = (start_on(&study)?, study.budget_bytes);
    let stopwatch = if is_to_measure { Some(Stopwatch::start(&study.workload, &mut model.experience)?) } else { None };
    let job = prepare(&mut study, model, seed, |oracle, lessons, experience| {
        Message::plain(format!("drew {} what-if samples", lessons.samples.len())).notice();
        stopwatch.iter().try_for_each(|it| it.time_sets(oracle, lessons, budget_bytes, seed, experience))
    })?;
    let trained = trainer::wait_for(job)?;
    let mut model = model_in(&trained)?;
    if let Some(stopwatch) = stopwatch {
        stopwatch.rule_out_slowdowns(&mut study, &mut model)?;
    }
    models::store(&model, &trained.place)?;
    Ok((model, trained.place))
}

pub fn model_in(checkpoint: &Checkpoint) -> Outcome<Model> {
    Ok(Loaded::from_bytes(&checkpoint.state).map_err(trainer::unusable)?.model)
}

/// The last model, having met these statements, and a seed.
pub fn start_on<P>(study: &Study<P>) -> Outcome<(Model, u64)> {
    let seed = trainer::seed()?;
    let mut model = models::load()?.map_or_else(|| Model::untrained(seed), |loaded| loaded.model);
    model.experience.meet(&study.workload.statements);
    Ok((model, seed))
}

/// Draws what-if samples. `add_timings` then gets the planner that has their candidates.
pub fn prepare<P: Policy>(
    study: &mut Study<P>,
    mut model: Model,
    seed: u64,
    add_timings: impl FnOnce(&mut Oracle, &Lessons, &mut Experience) -> Outcome<()>,
) -> Outcome<Job> {
    study.workload.statements.iter_mut().for_each(|it| model.experience.annotate(it, &Signature::of(it)));
    let (request, mut oracle) = study.open();
    let lessons = search::lessons(request, &mut oracle, seed);
    if lessons.samples.iter().all(|sample| sample.plan.uses.is_empty()) {
        let fault = "there is nothing to learn: no statement would use a new index";
        return Err(Message::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, fault)
            .hint("Let the application run for a while, or pass statements in \"queries\"."));
    }
    model.experience.note_plans(&lessons.problem(request), &lessons);
    add_timings(&mut oracle, &lessons, &mut model.experience)?;
    let course = Course {
        statements: request.statements.to_vec(),
        existing: request.existing.to_vec(),
        incumbents: request.incumbents.to_vec(),
        budget_bytes: request.budget_bytes,
        lessons,
    };
    Ok(Job::new(Subject::Indexes, &course, model.to_bytes(), settings::device(), seed))
}

/// The statement's plan with these candidates, if it uses any.
pub fn outline(oracle: &mut Oracle, statement: usize, signature: &Signature, set: &[CandidateId]) -> Option<Outline> {
    pg::check_for_interrupts();
    let described = &oracle.workload.statements[statement];
    let usable: Vec<_> = set.iter().copied().filter(|&id| described.may_use(oracle.index(id))).collect();
    let plan = oracle.plan_uncorrected(statement, &usable).map(|it| it.plan).filter(|it| !it.uses.is_empty())?;
    Some(signature.outline(plan.uses.iter().map(|&id| oracle.index(id)).map(|it| (it.table, it.digest())), plan.price))
}
