//! Brings the ledger and the catalog to agree. Every cycle starts here, so a crash, a cancel and a restore need no code
//! of their own.

use super::ledger::{DISQUALIFYING_STRIKES, Decision, Ledger, Row};
use super::owned::{self, Owned};
use super::tuner::Tuner;
use crate::pg::report::Message;
use crate::pg::sandbox::Outcome;
use crate::pg::transaction;

impl Tuner {
    /// Returns whether nothing is left to finish.
    pub fn recover(&mut self) -> Outcome<bool> {
        let (own, rows) = transaction::run(|| {
            for name in self.ledger.take_stock() {
                self.ledger.record(&name, "active", &Decision::new("adopt", "It has the worker's name and comment."));
            }
            (owned::all(), self.ledger.rows())
        });
        let mut is_done = true;
        for row in rows {
            let Some(index) = own.iter().find(|index| row.is_own && index.name == row.name) else {
                transaction::run(|| note_absence(&self.ledger, &row));
                continue;
            };
            match (row.state.as_str(), index.is_valid) {
                ("dropping", _) => is_done &= self.finish_drop(index)?,
                ("building", true) => is_done &= self.finish_interrupted_build(index)?,
                (_, false) if !index.is_relied_on => {
                    transaction::run(|| self.abandon(&index.name, "The build was interrupted."));
                    is_done &= self.finish_drop(index)?;
                }
                ("trial", _) if !self.memory.trials.iter().any(|trial| trial.indexes.contains(&index.name)) => {
                    transaction::run(|| self.ledger.decide(&index.name, "active", &Decision::new("create", "")));
                }
                _ => {}
            }
        }
        Ok(is_done)
    }
}

fn note_absence(ledger: &Ledger, row: &Row) {
    match (row.state.as_str(), row.exists) {
        ("kept", true) => return,
        ("kept", false) => {}
        (_, true) => return ledger.record(&row.name, "kept", &Decision::new("keep", "Its comment was changed.")),
        ("dropping", _) => ledger.publish(&row.name),
        ("building", _) => {
            ledger.back_off(&row.name);
            ledger.record(&row.name, "gone", &Decision::new("abandon", "The build was interrupted."));
        }
        _ if row.has_same_table => {
            ledger.strike(&row.name, DISQUALIFYING_STRIKES);
            let reason = "Someone dropped or renamed it, so it is not built again soon.";
            ledger.record(&row.name, "gone", &Decision::new("lose", reason));
        }
        _ => ledger.record(&row.name, "gone", &Decision::new("lose", "It went when its table was changed.")),
    }
    ledger.close(&row.name);
}

/// Where the extension was dropped during a build. Returns whether none is left.
pub fn sweep_without_ledger() -> bool {
    let invalid = transaction::run(owned::all).into_iter().filter(|index| !index.is_valid && !index.is_relied_on);
    let sweep = |index: Owned| {
        let is_gone = matches!(super::actions::drop_if_free(&index, super::obstacles::old()), Ok(Some(true)));
        if is_gone {
            Message::plain(format!("stis: abandon {}: The extension was dropped during its build.", index.name)).log();
        }
        is_gone
    };
    invalid.map(sweep).filter(|is_gone| !is_gone).count() == 0
}
