//! Estimates the keys of a whole table from those on a sample of its pages.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

/// A key on this many sampled pages is common enough to be counted by itself.
const COMMON_PAGES: u32 = 10;

/// An occurrence is one sampled key. The occurrences of one page must be consecutive.
#[derive(Clone, Copy, Debug)]
pub struct Occurrence {
    pub page: u32,
    pub hash: u64,
    pub bytes: u32,
}

/// A group has `keys` distinct keys. Each takes `bytes` and occurs in `copies` rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Group {
    pub keys: f64,
    pub copies: f64,
    pub bytes: f64,
}

impl Group {
    pub fn rows(&self) -> f64 {
        self.keys * self.copies
    }
}

#[derive(Default)]
struct Seen {
    rows: u32,
    pages: u32,
    last_page: u32,
    bytes: u32,
}

/// Estimates the table's keys from a sample that holds the fraction `share` of the table.
///
/// Copies on one page count once, or clustered keys would look rarer than they are. The number of rare keys then
/// comes from Chao's estimator for a sample without replacement. It goes by the keys seen once and twice, so skew
/// misleads it less than it does the estimator of ANALYZE.
pub fn groups(sample: impl Iterator<Item = Occurrence>, share: f64) -> Vec<Group> {
    let mut seen = FxHashMap::<u64, Seen>::default();
    seen.reserve(sample.size_hint().1.unwrap_or(0));
    for occurrence in sample {
        let key = seen.entry(occurrence.hash).or_default();
        key.pages += u32::from(key.rows == 0 || key.last_page != occurrence.page);
        *key = Seen { rows: key.rows + 1, pages: key.pages, last_page: occurrence.page, bytes: occurrence.bytes };
    }
    let mut groups = Vec::new();
    // Keys of one size are estimated together. That keeps apart those with a NULL in them, which repeat far more than
    // the rest; and, where it is known, those with no copy at all, which a btree stores differently.
    let mut tallies = BTreeMap::<_, KeyCounts>::new();
    for key in seen.values() {
        if key.pages >= COMMON_PAGES {
            groups.push(Group { keys: 1.0, copies: f64::from(key.rows) / share, bytes: key.bytes.into() });
        } else {
            tallies.entry((key.bytes, key.rows == 1 && share >= 1.0)).or_default().add(key);
        }
    }
    groups.extend(tallies.values().filter_map(|tally| tally.group(share)));
    groups
}

/// Puts all keys in one group. Counting copies would be wasted on an index that stores every copy in full.
pub fn ungrouped(sample: impl Iterator<Item = Occurrence>, share: f64) -> Vec<Group> {
    let (rows, bytes) = sample.fold((0.0, 0.0), |(rows, bytes), key| (rows + 1.0, bytes + f64::from(key.bytes)));
    (rows > 0.0).then(|| Group { keys: rows / share, copies: 1.0, bytes: bytes / rows }).into_iter().collect()
}

#[derive(Default)]
struct KeyCounts {
    keys: f64,
    rows: f64,
    on_one_page: f64,
    on_two_pages: f64,
    bytes: f64,
}

impl KeyCounts {
    fn add(&mut self, key: &Seen) {
        self.keys += 1.0;
        self.rows += f64::from(key.rows);
        self.on_two_pages += f64::from(key.pages == 2);
        self.on_one_page += f64::from(key.pages == 1);
        self.bytes += f64::from(key.bytes);
    }

    fn group(&self, share: f64) -> Option<Group> {
        let (once, twice) = (self.on_one_page, self.on_two_pages);
        let unseen = once * once * (1.0 - share) / (2.0 * twice * (1.0 - share) + once * share).max(1e-12);
        let keys = self.keys + unseen;
        (self.keys > 0.0).then(|| Group { keys, copies: self.rows / share / keys, bytes: self.bytes / self.keys })
    }
}
