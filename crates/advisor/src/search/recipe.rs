//! Stores a set of indexes in a form that holds no SQL, and from which a later search can make the same set.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::CandidateId;
use super::explore::Explorer;

/// A recipe names each index by its digest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    /// These pairs were merged on the way, in this order.
    merges: Vec<[u32; 2]>,
    members: Vec<u32>,
}

impl Recipe {
    pub(super) fn of(explorer: &Explorer, members: &[CandidateId]) -> Self {
        let mut open = members.to_vec();
        let mut merges = Vec::new();
        while let Some(id) = open.pop() {
            if let Some(&pair) = explorer.parents.get(&id) {
                merges.push((id, pair));
                open.extend(pair);
            }
        }
        let digest = |id: CandidateId| explorer.problem.candidates[id].digest;
        let merges = merges.into_iter().sorted().dedup().map(|(_, pair)| pair.map(digest));
        Self { merges: merges.collect(), members: members.iter().copied().map(digest).collect() }
    }

    /// Returns, sorted, those members that the present statements lead to.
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
