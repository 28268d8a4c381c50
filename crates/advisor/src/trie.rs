//! Keeps a set of indexes in which none is a prefix of another. It follows the index-set encoding of Xu, Qiao, Chen et
//! al., Radio Communications Technology 49(4), 2023.

use std::collections::BTreeMap;

use crate::index::{Index, Key, Method, Operand, TableId};

/// The set has one trie of key sequences for each table, access method and predicate.
///
/// Adding (a, b, c) over (a, b) extends it, adding (a, b) under (a, b, c) does nothing, and (a, b, e) is a new index.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct IndexSet {
    roots: BTreeMap<(TableId, Method, Vec<Operand>), TrieNode>,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct TrieNode {
    /// Several indexes end at one node only if each includes a column that the others lack.
    ending_here: Vec<Index>,
    children: BTreeMap<Key, TrieNode>,
}

impl IndexSet {
    /// Returns the members that `index` replaces, or `None` if a member covers it and nothing changes.
    pub fn add(&mut self, index: Index) -> Option<Vec<Index>> {
        if self.covering(&index).is_some() {
            return None;
        }
        let mut replaced = Vec::new();
        let mut node = self.roots.entry(root_of(&index)).or_default();
        for key in &index.keys {
            node = node.children.entry(key.clone()).or_default();
            replaced.extend(node.ending_here.extract_if(.., |member| index.covers(member)));
        }
        node.ending_here.push(index);
        Some(replaced)
    }

    /// Returns whether `index` was a member.
    pub fn remove(&mut self, index: &Index) -> bool {
        let root = root_of(index);
        let removed = self.roots.get_mut(&root).is_some_and(|node| node.remove(index, &index.keys));
        if self.roots.get(&root).is_some_and(TrieNode::is_empty) {
            self.roots.remove(&root);
        }
        removed
    }

    /// Returns a member that makes `index` redundant.
    pub fn covering(&self, index: &Index) -> Option<&Index> {
        let root = self.roots.get(&root_of(index))?;
        let node = index.keys.iter().try_fold(root, |node, key| node.children.get(key))?;
        node.members().find(|member| member.covers(index))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Index> {
        self.roots.values().flat_map(TrieNode::members)
    }
}

impl FromIterator<Index> for IndexSet {
    fn from_iter<I: IntoIterator<Item = Index>>(indexes: I) -> Self {
        let mut set = Self::default();
        for index in indexes {
            set.add(index);
        }
        set
    }
}

impl TrieNode {
    fn members(&self) -> Box<dyn Iterator<Item = &Index> + '_> {
        Box::new(self.ending_here.iter().chain(self.children.values().flat_map(TrieNode::members)))
    }

    fn is_empty(&self) -> bool {
        self.ending_here.is_empty() && self.children.is_empty()
    }

    fn remove(&mut self, index: &Index, path: &[Key]) -> bool {
        let Some((key, rest)) = path.split_first() else {
            return self.ending_here.extract_if(.., |member| member == index).count() > 0;
        };
        let removed = self.children.get_mut(key).is_some_and(|child| child.remove(index, rest));
        self.children.retain(|_, child| !child.is_empty());
        removed
    }
}

fn root_of(index: &Index) -> (TableId, Method, Vec<Operand>) {
    (index.table, index.method, index.predicate.clone())
}
