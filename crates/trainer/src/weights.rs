//! Trains the time model that stis ships, and compares it with simpler ones on databases that it has not seen.

use std::error::Error;
use std::fs;
use std::path::Path;

use burn::backend::Autodiff;
use itertools::Itertools;
use neural::{Cpu, job};
use prediction::training::{self, Fitted, StudiedPlan, TimedPlan};

const FOLDS: usize = 3;
const RIVALS: [&str; 6] = [
    "the planner's cost",
    "the cost, corrected by fixed rules",
    "a linear fit for each operator",
    "the network without row counts",
    "the network",
    "the network's mean over the range",
];

/// Holds a statement's text and its plans. The first plan has no new index.
type StudiedStatement = (String, Vec<StudiedPlan>);

/// Each file in `folder` holds one database's statements, as bench/timings.py wrote them.
pub fn train(folder: &Path, output: &Path) -> Result<(), Box<dyn Error>> {
    let paths: Vec<_> = fs::read_dir(folder)?.map_ok(|entry| entry.path()).try_collect()?;
    let databases: Vec<_> = paths.iter().sorted().map(|path| read(path)).try_collect()?;
    let plans = databases.iter().flatten().map(|it| it.1.len()).sum::<usize>();
    println!("{plans} plans of {} statements in {} databases", databases.iter().flatten().count(), databases.len());

    let mut errors = RIVALS.map(|_| Vec::new());
    for fold in 0..FOLDS {
        let part = |is_left_out| databases.iter().enumerate().filter(move |it| (it.0 % FOLDS == fold) == is_left_out);
        let seen = part(false).flat_map(|it| it.1).collect_vec();
        let counted = fit(&seen, |plan| plan.timed.clone())?;
        let uncounted = fit(&seen, |plan| TimedPlan { tree: plan.uncounted.clone(), ..plan.timed.clone() })?;
        for (_, plans) in part(true).flat_map(|it| it.1) {
            let predict = |plan: &StudiedPlan| {
                let forecast = counted.network.forecast(&plan.timed.tree);
                let linear = counted.linear_forecast(&plan.timed.tree).likely;
                let blind = uncounted.network.forecast(&plan.uncounted).likely;
                [plan.cost, plan.adjusted_cost, linear, blind, forecast.likely, forecast.expected]
            };
            // As in advice from traffic, the time before the change is known, and each model scales it.
            let Some((before, others)) = plans.split_first().filter(|it| !it.0.timed.was_stopped) else { continue };
            let first = predict(before);
            for after in others {
                let change = after.timed.milliseconds / before.timed.milliseconds;
                let predicted = predict(after);
                for (rival, errors) in errors.iter_mut().enumerate() {
                    let error = (predicted[rival] / first[rival] / change).ln();
                    errors.push(if after.timed.was_stopped { (-error).max(0.0) } else { error.abs() });
                }
            }
        }
    }
    println!("The time after {} changes, on databases left out of training, is off by a factor of:", errors[0].len());
    for (name, errors) in RIVALS.iter().zip(&mut errors) {
        errors.sort_by(f64::total_cmp);
        let [median, high] =
            [5, 9].map(|tenths| errors.get(errors.len() * tenths / 10).map_or(f64::NAN, |it| it.exp()));
        println!("  {name:36} {median:5.2} in the median, {high:6.2} at the 90th percentile");
    }
    let model = fit(&databases.iter().flatten().collect_vec(), |plan| plan.timed.clone())?.network;
    Ok(fs::write(output, model.to_bytes())?)
}

fn read(path: &Path) -> std::io::Result<Vec<StudiedStatement>> {
    let bytes = fs::read(path)?;
    let (mut rest, mut statements) = (&bytes[..], Vec::new());
    while !rest.is_empty() {
        statements.push(job::receive(&mut rest)?);
    }
    Ok(statements)
}

fn fit(statements: &[&StudiedStatement], view: fn(&StudiedPlan) -> TimedPlan) -> Result<Fitted, &'static str> {
    let plans = statements.iter().map(|it| it.1.iter().map(view).collect_vec()).collect_vec();
    training::fit::<Autodiff<Cpu>>(&plans, 0, &Default::default()).ok_or("training diverged")
}
