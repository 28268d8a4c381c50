//! Takes the standbys' traffic into this server's store, and their use of indexes into the worker's memory.

use super::tuner::Tuner;
use super::{memory, owned};
use crate::fleet::standbys::{self, Census};
use crate::pg::report::Message;
use crate::pg::sandbox::Outcome;
use crate::pg::{self, catalog, text, transaction};
use crate::{capture, settings};

/// For so long after a standby is first heard, its statements may not be expected yet.
const NAPTIMES_TO_KNOW: u32 = 7;

pub enum Heard {
    /// Whether a standby may still be reading indexes out of sight.
    All { is_any_unseen: bool },
    /// Completes "waiting for ...".
    NotFrom(String),
}

impl Tuner {
    pub fn listen_to_standbys(&mut self) -> Outcome<Heard> {
        let Census { listed, heard, silent, has_unnamed } = standbys::census()?;
        self.has_standbys = !listed.is_empty();
        let own = if self.has_standbys { transaction::run(owned::all) } else { Vec::new() };
        let mut awaited = silent.map(|(name, fault)| (name, "answer", Some(fault)));
        for (name, news) in heard {
            // An index that it does not have yet would seem to be of no use to it.
            if own.iter().any(|index| index.is_valid && !news.indexes.contains(&index.oid.to_u32())) {
                awaited.get_or_insert((name.clone(), "catch up", None));
            }
            self.take_in(&name, news)?;
        }
        let is_listed = |name: &str| listed.iter().any(|it| it == name);
        transaction::run(|| self.memory.standbys.keep(is_listed, |oid| catalog::relation(oid.into()).is_some()));
        let Some((name, deed, fault)) = awaited else {
            let is_any_new = self.memory.standbys.joined_at
                > Some(pg::clock() - (settings::naptime() * NAPTIMES_TO_KNOW).as_micros() as i64);
            return Ok(Heard::All { is_any_unseen: has_unnamed || is_any_new });
        };
        // Anyone can read the status, and the cause may name hosts and users.
        let what = transaction::run(|| format!("standby {} to {deed}", text::quote_identifier(&name)));
        if let Some(fault) = fault
            && self.memory.waiting_for.as_ref() != Some(&what)
        {
            Message { text: format!("stis: waiting for {what}: {}", fault.text), ..fault }.log();
        }
        self.memory.watch.note_gap();
        Ok(Heard::NotFrom(what))
    }

    fn take_in(&mut self, name: &str, news: tuning::standbys::News) -> Outcome<()> {
        if !self.memory.standbys.knows(name) {
            self.memory.watch.note_gap();
            self.memory.standbys.joined_at = Some(pg::clock());
            self.memory.indexes.values_mut().for_each(|index| index.idle_seconds = 0.0);
        }
        let entries = self.memory.standbys.hear(name, news);
        // First, or a cycle that is cut short would take the same calls in again.
        memory::save(&self.memory)?;
        if let Some(store) = capture::store() {
            entries.iter().for_each(|it| store.absorb(it, pg::clock(), settings::half_life()));
        }
        Ok(())
    }
}
