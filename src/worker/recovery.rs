//! Brings the ledger and the catalog to agree. Every cycle starts here, so a crash, a cancel and a restore need no code
//! of their own.

use super::dropping::{self, DropProgress};
use super::ledger::{Action, BLOCKING_PENALTY, Decision, IndexState, Ledger, LedgerRow};
use super::owned;
use super::tuner::Tuner;
use crate::pg::report::Message;
use crate::pg::sandbox::PgResult;
use crate::pg::{store, transaction};
use crate::queue;

impl Tuner {
    /// Returns whether no build is left to finish.
    pub fn recover(&mut self) -> PgResult<bool> {
        let (own, rows) = transaction::run(|| {
            store::finish_restore();
            queue::hand_over_channels();
            owned::loosen_all();
            for name in self.ledger.sync_with_catalog() {
                self.ledger.record(
                    &name,
                    IndexState::Active,
                    &Decision::new(Action::Adopt, "It has the worker's name and comment."),
                );
            }
            (owned::all(), self.ledger.rows())
        });
        let mut is_done = true;
        for row in rows {
            let Some(index) = own.iter().find(|index| row.is_own && index.name == row.name) else {
                transaction::run(|| record_absence(&self.ledger, &row));
                continue;
            };
            match (row.state, index.is_valid) {
                (IndexState::Dropping, _) => _ = self.finish_drop(index)?,
                (IndexState::Building, true) => is_done &= self.finish_interrupted_build(index)?,
                (_, false) if !index.is_relied_on => {
                    transaction::run(|| self.abandon(&index.name, "The build was interrupted."));
                    self.finish_drop(index)?;
                }
                (IndexState::Trial, _)
                    if !self.state.trials.iter().any(|trial| trial.indexes.contains(&index.name)) =>
                {
                    transaction::run(|| {
                        self.ledger.decide(&index.name, IndexState::Active, &Decision::new(Action::Create, ""))
                    });
                }
                _ => {}
            }
        }
        Ok(is_done)
    }
}

fn record_absence(ledger: &Ledger, row: &LedgerRow) {
    match (row.state, row.exists) {
        (IndexState::Kept, true) => return,
        (IndexState::Kept, false) => {}
        (_, true) => {
            return ledger.record(
                &row.name,
                IndexState::Kept,
                &Decision::new(Action::Keep, "Its comment was changed."),
            );
        }
        (IndexState::Dropping, _) => ledger.publish_once(&row.name),
        (IndexState::Building, _) => {
            ledger.back_off(&row.name);
            ledger.record(&row.name, IndexState::Gone, &Decision::new(Action::Abandon, "The build was interrupted."));
        }
        _ if row.has_same_table => {
            ledger.penalize(&row.name, BLOCKING_PENALTY);
            let reason = "Someone dropped or renamed it, so it is not built again soon.";
            ledger.record(&row.name, IndexState::Gone, &Decision::new(Action::Lose, reason));
        }
        _ => ledger.record(
            &row.name,
            IndexState::Gone,
            &Decision::new(Action::Lose, "It went when its table was changed."),
        ),
    }
    ledger.close(&row.name);
}

/// Removes the invalid indexes that are left if the extension was dropped during a build or a drop. Returns whether the
/// worker has nothing more to do.
pub fn sweep_without_ledger() -> PgResult<bool> {
    let invalid = transaction::run(owned::all).into_iter().filter(|index| !index.is_valid && !index.is_relied_on);
    let mut is_done = true;
    let mut poll = None;
    for index in invalid {
        let log = |outcome: &str| {
            Message::plain(format!("stis: abandon {}: The extension was dropped. {outcome}", index.name)).log()
        };
        match dropping::advance(&index, super::obstacles::old(), &mut poll)? {
            DropProgress::Gone => log("So is the index."),
            DropProgress::OutOfUse(delay) if delay.is_open_ended => {
                log("A standby may hold the index, so it is left for you to drop.")
            }
            DropProgress::OutOfUse(_) | DropProgress::Blocked => is_done = false,
            DropProgress::Spared => {}
        }
    }
    Ok(is_done)
}
