//! Judges whether a new index helped, by the times of live traffic.
//!
//! Each statement is compared with itself before the build, and weighted by its calls after it, so a change in the
//! mix does not count. Statements that the index cannot touch show how far the whole machine has slowed.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use traffic::Usage;

use crate::{Cycle, StatementId, TimingStats};

/// A statement has been timed once it has finished in this many cycles.
const TIMED_CYCLES: f64 = 3.0;
/// A finding that may be noise waits for this many timed cycles.
const SURE_CYCLES: f64 = 10.0;
/// After this long, a verdict does not wait for the rarer statements.
const LONG_ENOUGH: Cycle = 30;
/// Where an index gains more than it loses, a statement that it slowed has this many cycles to get an index of its own
/// before the first is reverted.
const SLOWDOWN_GRACE: Cycle = 20;
/// No review starts for this long after a build, because a review would disturb the times.
const QUIET_CYCLES: Cycle = 5;

/// A statement counts as slower if it has slowed by this factor, by two standard errors, and by `FELT_MS` per call.
const SLOWER: f64 = 1.5;
const SLOWER_WRITE: f64 = 1.2;
const FELT_MS: f64 = 0.2;
/// One call is enough evidence if it is slower by this factor and has lost `GROSS_MS` in all.
const GROSS: f64 = 10.0;
const GROSS_MS: f64 = 10_000.0;
/// Time that a statement loses counts this many times against what others gain.
const HARM: f64 = 10.0;
/// Writes may lose up to this many times the gain, which allows for noise in both.
const WRITE_ALLOWANCE: f64 = 2.0;
/// An index must speed up some statement by this factor, since a smaller gain may be noise and is not worth the index's
/// space and upkeep.
const LEAST_SPEED_UP: f64 = 1.05;
/// The machine's slowdown is the median over statements that do not use the index. With fewer than this many, one
/// erratic statement could decide it, so no slowdown is assumed.
const LEAST_BYSTANDERS: usize = 3;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    /// A trial covers one index, or the same index on several partitions.
    pub indexes: Vec<String>,
    pub started: Cycle,
    pub comparisons: BTreeMap<StatementId, Comparison>,
    /// The index has this share in what the indexes built with it add to the table's writes.
    pub share_of_upkeep: f64,
    seconds: f64,
    /// The verdict that the index helped sets this. From then on, only statements that were not yet timed are tracked.
    pub saved_ms_per_second: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Comparison {
    pub role: TrialRole,
    pub before: TimingStats,
    pub after: TimingStats,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum TrialRole {
    /// The index was built for this statement.
    Helped,
    Writer,
    Reader,
    /// The statement runs on other tables.
    Bystander,
}

/// The times are means per call, over the statements that decided the verdict.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Figures {
    pub statements: Vec<StatementId>,
    pub calls: f64,
    pub ms_before: f64,
    pub ms_after: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// There are no figures if no earlier time is known.
    Helped(Option<Figures>),
    Slower(Figures),
    /// The index slowed some statements, by less than it saved the rest.
    SlowedOthers(Figures),
    /// The figures count the unfinished calls, and give the time before the build.
    Unfinished(Figures),
    SlowedWrites(Figures),
    NoGain(Figures),
    Unused,
}

type Compared<'a> = (&'a StatementId, &'a Comparison);

impl Comparison {
    pub fn new(role: TrialRole, before: TimingStats) -> Self {
        Self { role, before, after: TimingStats::default() }
    }

    fn ratio(&self) -> Option<f64> {
        Some(self.after.ms_per_unit()? / self.before.ms_per_unit()?.max(1e-6))
    }

    /// Returns the time lost in all the calls since the build, which is negative for a gain.
    fn lost_ms(&self, machine: f64) -> f64 {
        self.before
            .ms_per_unit()
            .map_or(0.0, |before| self.after.usage.milliseconds - before * machine * self.after.units)
    }

    fn is_timed(&self) -> bool {
        self.after.cycles >= TIMED_CYCLES || self.is_grossly_slower() || self.stopped_finishing()
    }

    fn is_grossly_slower(&self) -> bool {
        self.ratio().is_some_and(|ratio| ratio >= GROSS) && self.lost_ms(1.0) >= GROSS_MS
    }

    /// Detects calls that no longer finish, as under a statement timeout. Calls that are still running look the same,
    /// hence the wide margin.
    fn stopped_finishing(&self) -> bool {
        let (before, after) = (self.before.usage, self.after.usage);
        before.finished >= 0.9 * before.calls.max(1.0) && after.calls >= 10.0 && after.finished < 0.2 * after.calls
    }

    fn is_slower(&self, factor: f64, machine: f64) -> bool {
        let error = self.after.standard_error().hypot(self.before.standard_error() * machine);
        self.ratio().is_some_and(|ratio| ratio >= factor * machine)
            && (self.lost_ms(machine) > 2.0 * error * self.after.units || self.is_grossly_slower())
    }
}

impl Trial {
    pub fn new(started: Cycle, comparisons: BTreeMap<StatementId, Comparison>, share_of_upkeep: f64) -> Self {
        Self { indexes: Vec::new(), started, comparisons, share_of_upkeep, seconds: 0.0, saved_ms_per_second: None }
    }

    pub fn observe(&mut self, deltas: &BTreeMap<StatementId, Usage>, seconds: f64) {
        self.seconds += if deltas.is_empty() { 0.0 } else { seconds };
        for (id, comparison) in &mut self.comparisons {
            if let Some(&usage) = deltas.get(id) {
                comparison.after.add(usage, 1.0);
            }
        }
    }

    /// These statements lose another index, and this one is not to be blamed for that.
    pub fn excuse<'a>(&mut self, statements: impl IntoIterator<Item = &'a StatementId>) {
        for id in statements {
            self.comparisons.entry(*id).and_modify(|it| it.before = TimingStats::default());
        }
    }

    pub(crate) fn needs_quiet(&self, now: Cycle) -> bool {
        self.saved_ms_per_second.is_none() && now - self.started < QUIET_CYCLES
    }

    /// Returns the statements whose plans `judge` needs. If there are none, there is nothing to judge yet.
    pub fn timed(&self) -> impl Iterator<Item = StatementId> {
        self.comparisons.iter().filter(|(_, it)| it.role != TrialRole::Bystander && it.is_timed()).map(|(&id, _)| id)
    }

    /// `users` are the statements whose plans have the index, each with the index's share in its gain or loss. Returns
    /// `None` while it is too early to say, or there is nothing new to say.
    pub fn judge(&mut self, now: Cycle, users: &BTreeMap<StatementId, f64>, is_scanned: bool) -> Option<Verdict> {
        let timed = self.comparisons.iter().filter(|(_, it)| it.is_timed());
        let (using, others): (Vec<Compared>, Vec<Compared>) = timed.partition(|(id, _)| users.contains_key(id));
        let machine = machine_slowdown(&others);
        let lost = |group: &[Compared]| -> f64 {
            group.iter().map(|(id, it)| it.lost_ms(machine) * users.get(id).unwrap_or(&self.share_of_upkeep)).sum()
        };
        let faster = select(&using, |it| it.lost_ms(machine) < 0.0);
        let gain = self.saved_ms_per_second.unwrap_or(0.0) * self.seconds - lost(&faster);
        let is_felt = |it: &Comparison| it.lost_ms(machine) >= FELT_MS * it.after.usage.finished;
        let slower = select(&using, |it| it.is_slower(SLOWER, machine) && is_felt(it));
        let unfinished = select(&using, Comparison::stopped_finishing);
        if !unfinished.is_empty() {
            let calls = unfinished.iter().map(|(_, it)| it.after.usage.calls - it.after.usage.finished).sum();
            let before = unfinished.iter().filter_map(|(_, it)| it.before.ms_per_call()).fold(0.0, f64::max);
            return Some(Verdict::Unfinished(Figures { calls, ms_before: before, ..figures(&unfinished) }));
        }
        if !slower.is_empty() && lost(&slower) * HARM > gain {
            // Where the index gains more than it loses, a review may yet give the losers an index of their own.
            let is_net_gain = gain > lost(&slower);
            let verdict = if is_net_gain { Verdict::SlowedOthers } else { Verdict::Slower };
            return (!is_net_gain || now - self.started >= SLOWDOWN_GRACE).then(|| verdict(figures(&slower)));
        }
        if self.saved_ms_per_second.is_some() {
            self.comparisons.retain(|_, it| !it.is_timed());
            return None;
        }

        let is_long = now - self.started >= LONG_ENOUGH;
        let helped = || self.comparisons.values().filter(|it| it.role == TrialRole::Helped);
        let are_all_timed = helped().all(Comparison::is_timed);
        let is_sure = |group: &[Compared]| group.iter().any(|(_, it)| it.after.cycles >= SURE_CYCLES);
        if !is_scanned || using.is_empty() {
            // Scans are counted some seconds late, so a plan that has the index gets more time.
            let had_its_chance = are_all_timed && helped().any(|it| it.after.cycles >= SURE_CYCLES);
            let is_unused = !is_scanned && had_its_chance && (using.is_empty() || is_long);
            return if is_scanned && is_long { self.conclude(None, 0.0) } else { is_unused.then_some(Verdict::Unused) };
        }
        if !are_all_timed && !is_long {
            return None;
        }
        let compared = select(&using, |it| it.ratio().is_some());
        if compared.len() == using.len() {
            let writes = select(&others, |it| it.role == TrialRole::Writer && it.is_slower(SLOWER_WRITE, machine));
            if lost(&writes) > WRITE_ALLOWANCE * gain {
                return is_sure(&writes).then(|| Verdict::SlowedWrites(figures(&writes)));
            }
            if compared.iter().all(|(_, it)| it.ratio() > Some(machine / LEAST_SPEED_UP)) {
                return is_sure(&compared).then(|| Verdict::NoGain(figures(&compared)));
            }
        }
        let figures = (!compared.is_empty()).then(|| figures(&compared));
        let net = -lost(&compared);
        self.conclude(figures, net)
    }

    fn conclude(&mut self, figures: Option<Figures>, saved_ms: f64) -> Option<Verdict> {
        self.saved_ms_per_second = Some(saved_ms / self.seconds.max(1e-3));
        self.comparisons.retain(|_, it| it.role != TrialRole::Bystander && !it.is_timed());
        Some(Verdict::Helped(figures))
    }
}

fn select<'a>(group: &[Compared<'a>], wanted: impl Fn(&Comparison) -> bool) -> Vec<Compared<'a>> {
    group.iter().copied().filter(|(_, it)| wanted(it)).collect()
}

/// Returns at least one, because a machine that got faster may owe that to the index.
fn machine_slowdown(others: &[Compared]) -> f64 {
    let untouched = others.iter().filter(|(_, it)| matches!(it.role, TrialRole::Bystander | TrialRole::Reader));
    let ratios = untouched.filter_map(|(_, it)| it.ratio()).sorted_by(f64::total_cmp).collect_vec();
    if ratios.len() < LEAST_BYSTANDERS { 1.0 } else { ratios[(ratios.len() - 1) / 2].max(1.0) }
}

fn figures(group: &[Compared]) -> Figures {
    let sum = |figure: fn(&Comparison) -> f64| group.iter().map(|(_, it)| figure(it)).sum::<f64>();
    let (calls, after) = (sum(|it| it.after.usage.finished), sum(|it| it.after.usage.milliseconds));
    Figures {
        statements: group.iter().map(|(id, _)| **id).collect(),
        calls,
        ms_before: (after - sum(|it| it.lost_ms(1.0))) / calls.max(1.0),
        ms_after: after / calls.max(1.0),
    }
}
