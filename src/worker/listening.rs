//! Takes the standbys' traffic into this server's store, and their use of indexes into the worker's memory.

use super::memory;
use super::tuner::Tuner;
use crate::fleet::standbys;
use crate::pg::report::Message;
use crate::pg::sandbox::Outcome;
use crate::pg::{self, catalog, text, transaction};
use crate::{capture, settings};

pub enum Heard {
    /// Whether some other standby may be reading indexes out of sight.
    All { is_any_unlisted: bool },
    /// Completes "waiting for ...".
    NotFrom(String),
}

impl Tuner {
    pub fn listen_to_standbys(&mut self) -> Outcome<Heard> {
        let (nodes, mut followers) = transaction::run(|| standbys::all().map(|nodes| (nodes, standbys::followers())))?;
        let (mut origins, mut streaming, mut silent) = (Vec::new(), 0, None);
        self.has_standbys = !nodes.is_empty();
        for node in &nodes {
            match standbys::fetch(node) {
                Ok(Some(news)) if !origins.contains(&news.origin) => {
                    origins.push(news.origin);
                    followers = followers.saturating_add(news.followers);
                    streaming += usize::from(news.is_streaming);
                    self.take_in(&node.server, news);
                }
                Ok(_) => {}
                Err(fault) if fault.is_cancel() => return Err(fault),
                Err(fault) => silent = Some((node, fault)),
            }
        }
        let is_listed = |name: &str| nodes.iter().any(|node| node.server == name);
        transaction::run(|| self.memory.standbys.keep(is_listed, |oid| catalog::relation(oid.into()).is_some()));
        let Some((node, fault)) = silent else {
            // Or a cycle that is cut short would take the same calls in again.
            return self
                .has_standbys
                .then(|| memory::save(&self.memory))
                .transpose()
                .map(|_| Heard::All { is_any_unlisted: followers > streaming });
        };
        // Anyone can read the status, and the cause may name hosts and users.
        let what = transaction::run(|| format!("standby {} to answer", text::quote_identifier(&node.server)));
        if self.memory.waiting_for.as_ref() != Some(&what) {
            Message { text: format!("stis: waiting for {what}: {}", fault.text), ..fault }.log();
        }
        self.memory.watch.note_gap();
        Ok(Heard::NotFrom(what))
    }

    fn take_in(&mut self, name: &str, news: tuning::standbys::News) {
        if !self.memory.standbys.knows(name) {
            self.memory.watch.note_gap();
        }
        let entries = self.memory.standbys.hear(name, news);
        capture::store()
            .inspect(|store| entries.iter().for_each(|it| store.absorb(it, pg::clock(), settings::half_life())));
    }
}
