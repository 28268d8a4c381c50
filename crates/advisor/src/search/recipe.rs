//! A set of indexes in a form that holds no SQL, and from which a later search can make the same set.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::CandidateId;
use super::explore::Explorer;

/// All are digests.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    /// The pairs that were merged on the way, in order.
    merges: Vec<[u32; 2]>,
    members: Vec<u32>,
}

impl Recipe {
    pub(super) fn of(explorer: &Explorer, members: &[CandidateId]) -> Self {
        let (mut open, mut merges) = (members.to_vec(), Vec::new());
        while let Some(id) = open.pop() {
            merges.extend(explorer.parents.get(&id).map(|&pair| (id, pair)));
            open.extend(explorer.parents.get(&id).into_iter().flatten());
        }
        let digest = |id: CandidateId| explorer.problem.candidates[id].digest;
        let merges = merges.into_iter().sorted().dedup().map(|(_, pair)| pair.map(digest));
        Self { merges: merges.collect(), members: members.iter().copied().map(digest).collect() }
    }

    /// Those of its members that today's statements lead to; sorted.
    pub(super) fn follow(&self, explorer: &mut Explorer) -> Vec<CandidateId> {
        let find = |explorer: &Explorer, digests: &[u32]| {
            explorer.problem.candidates.iter().positions(|it| digests.contains(&it.digest)).collect_vec()
        };
        for pair in &self.merges {
            for (a, b) in find(explorer, &pair[..1]).into_iter().cartesian_product(find(explorer, &pair[1..])) {
                explorer.admit_merged([a, b]);
            }
        }
        explorer.recall();
        find(explorer, &self.members)
    }
}
