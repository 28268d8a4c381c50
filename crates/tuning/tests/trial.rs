//! Tests the verdicts on simulated times.

use std::collections::BTreeMap;

use stis_tuning::TimingStats;
use stis_tuning::trial::{Comparison, Trial, TrialRole, Verdict};
use traffic::Usage;

/// The fields are a statement's role, whether it uses the index, its calls in a cycle, and its time before and after.
type Statement = (TrialRole, bool, f64, f64, f64);

/// Times vary by up to 30% from cycle to cycle. A time of NaN is that of calls which do not finish.
fn verdict(statements: &[Statement]) -> Option<Verdict> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut usage = |calls: f64, ms: f64| match ms.is_nan() {
        true => Usage { calls, ..Usage::default() },
        false => {
            Usage { calls, finished: calls, milliseconds: calls * ms * (0.7 + 0.6 * random.f64()), ..Usage::default() }
        }
    };
    let numbered = || (0..).map(|number| (number, 0)).zip(statements);
    let comparisons = numbered().map(|(id, &(role, _, calls, ms, _))| {
        let mut before = TimingStats::default();
        (0..6).for_each(|_| before.add(usage(calls, ms), 0.85));
        (id, Comparison::new(role, before))
    });
    let mut trial = Trial::new(0, comparisons.collect(), 1.0);
    let users: BTreeMap<_, _> = numbered().filter(|(_, it)| it.1).map(|(id, _)| (id, 1.0)).collect();
    (1..100).find_map(|cycle| {
        trial.observe(&numbered().map(|(id, it)| (id, usage(it.2, it.4))).collect(), 1.0);
        trial.judge(cycle, &users, !users.is_empty())
    })
}

const HELPED: Statement = (TrialRole::Helped, true, 10.0, 10.0, 1.0);

#[test]
fn a_gain_is_kept_with_its_figures() {
    let Some(Verdict::Helped(Some(figures))) = verdict(&[HELPED, (TrialRole::Writer, false, 100.0, 0.1, 0.15)]) else {
        panic!()
    };
    assert!((5.0..20.0).contains(&(figures.ms_before / figures.ms_after)));
}

#[test]
fn harm_to_another_statement_outweighs_a_larger_gain() {
    let Some(Verdict::SlowedOthers(figures)) = verdict(&[HELPED, (TrialRole::Reader, true, 1.0, 10.0, 50.0)]) else {
        panic!()
    };
    assert_eq!(figures.statements, [(1, 0)]);
}

#[test]
fn a_statement_that_now_times_out_is_harmed() {
    assert!(matches!(verdict(&[(TrialRole::Helped, true, 5.0, 10.0, f64::NAN)]), Some(Verdict::Unfinished(_))));
}

#[test]
fn writes_count() {
    assert!(matches!(verdict(&[HELPED, (TrialRole::Writer, false, 1000.0, 0.1, 0.5)]), Some(Verdict::SlowedWrites(_))));
}

#[test]
fn no_gain_and_no_use_are_told_apart() {
    assert!(matches!(verdict(&[(TrialRole::Helped, true, 10.0, 10.0, 12.0)]), Some(Verdict::NoGain(_))));
    assert_eq!(verdict(&[(TrialRole::Helped, false, 10.0, 10.0, 10.0)]), Some(Verdict::Unused));
}

#[test]
fn a_slower_machine_is_not_blamed_on_the_index() {
    let (slowed, bystander) =
        ((TrialRole::Helped, true, 10.0, 10.0, 25.0), (TrialRole::Bystander, false, 10.0, 1.0, 10.0));
    assert!(matches!(verdict(&[slowed]), Some(Verdict::Slower(_))));
    assert!(matches!(verdict(&[slowed, bystander, bystander, bystander]), Some(Verdict::Helped(_))));
}
