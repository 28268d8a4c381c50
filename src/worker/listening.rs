//! Takes the standbys' traffic into this server's store, and their use of indexes into the tuner's state.

use super::tuner::Tuner;
use super::{owned, state};
use crate::fleet::standbys::{self, StandbyPoll};
use crate::pg::report::Message;
use crate::pg::sandbox::PgResult;
use crate::pg::{self, catalog, text, transaction};
use crate::{capture, settings};

/// For this many naptimes after a standby first reports, its statements may not be expected yet.
const NAPTIMES_TO_KNOW: u32 = 7;

pub enum StandbyContact {
    /// Every named standby answered. `is_any_unseen` is set if a standby may still be reading indexes out of sight.
    All { is_any_unseen: bool },
    /// A standby is silent or behind. The text completes "waiting for ...".
    WaitingFor(String),
}

impl Tuner {
    pub fn listen_to_standbys(&mut self) -> PgResult<StandbyContact> {
        let StandbyPoll { listed, reports, silent, has_unnamed } = standbys::poll()?;
        self.has_standbys = !listed.is_empty();
        let own = if self.has_standbys { transaction::run(owned::all) } else { Vec::new() };
        let mut awaited = silent.map(|(name, fault)| (name, "answer", Some(fault)));
        for (name, report) in reports {
            // An index that the standby does not have yet would seem to be of no use there.
            if own.iter().any(|index| index.is_valid && !report.indexes.contains(&index.oid.to_u32())) {
                awaited.get_or_insert((name.clone(), "catch up", None));
            }
            self.take_in(&name, report)?;
        }
        let is_listed = |name: &str| listed.iter().any(|it| it == name);
        transaction::run(|| self.state.standbys.keep(is_listed, |oid| catalog::relation(oid.into()).is_some()));
        let Some((name, action, fault)) = awaited else {
            let is_any_new = self.state.standbys.joined_at
                > Some(pg::clock() - (settings::naptime() * NAPTIMES_TO_KNOW).as_micros() as i64);
            return Ok(StandbyContact::All { is_any_unseen: has_unnamed || is_any_new });
        };
        // Anyone can read the status, and the cause may name hosts and users.
        let what = transaction::run(|| format!("standby {} to {action}", text::quote_identifier(&name)));
        if let Some(fault) = fault
            && self.state.waiting_for.as_ref() != Some(&what)
        {
            Message { text: format!("stis: waiting for {what}: {}", fault.text), ..fault }.log();
        }
        self.state.tracker.record_gap();
        Ok(StandbyContact::WaitingFor(what))
    }

    fn take_in(&mut self, name: &str, report: tuning::standbys::StandbyReport) -> PgResult<()> {
        if !self.state.standbys.knows(name) {
            self.state.tracker.record_gap();
            self.state.standbys.joined_at = Some(pg::clock());
            self.state.indexes.values_mut().for_each(|index| index.idle_seconds = 0.0);
        }
        let entries = self.state.standbys.absorb(name, report);
        // The state is saved first, or a cycle that is cut short would take the same calls in again.
        state::save(&self.state)?;
        if let Some(store) = capture::store() {
            entries.iter().for_each(|it| store.absorb(it, pg::clock(), settings::half_life()));
        }
        Ok(())
    }
}
