//! Estimates the pages of a freshly built index from its keys. A key's `bytes` are those of its whole index tuple.

use crate::index::Method;
use crate::keys::Group;

pub const PAGE_BYTES: u64 = 8192;
/// A btree accepts no tuple of more bytes than this.
pub const LARGEST_BTREE_TUPLE: u32 = 2704;

const PAGE: f64 = PAGE_BYTES as f64;
/// The page header and the special space hold no tuples.
const USABLE: f64 = PAGE - 40.0;
const LINE_POINTER: f64 = 4.0;
const ROW_POINTER: f64 = 6.0;

#[derive(Clone, Copy, Debug)]
pub struct Build {
    pub method: Method,
    pub table_pages: f64,
    /// The index is a btree that folds equal keys into one tuple.
    pub deduplicates: bool,
    /// The index is a GiST whose classes can all sort, so the build packs its pages.
    pub presorted: bool,
    /// For a GiST that is not presorted, this runs from 0 if the first key comes at random to 1 if it comes in order.
    pub order: f64,
    pub fill_percent: Option<u32>,
    pub range_pages: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size {
    pub pages: u32,
    /// The height counts the levels above the leaves. It is zero for all but a btree.
    pub height: u32,
}

impl Size {
    pub fn bytes(self) -> u64 {
        u64::from(self.pages) * PAGE_BYTES
    }
}

pub fn estimate(build: &Build, keys: &[Group]) -> Size {
    let rows: f64 = keys.iter().map(Group::rows).sum();
    let tuple = keys.iter().map(|group| group.rows() * group.bytes).sum::<f64>() / rows.max(1e-9) + LINE_POINTER;
    let fill = |default: u32| f64::from(build.fill_percent.unwrap_or(default)) / 100.0;
    let pages = match build.method {
        Method::Btree => return btree(keys, tuple, build.deduplicates, fill(90)),
        Method::Hash => hash(keys, rows, fill(75)),
        // Pages split in two as they fill, which leaves them half full if keys come in order and two thirds if not.
        Method::Gist if !build.presorted => rows * tuple / (USABLE * fill(90) * (0.665 - 0.165 * build.order)),
        Method::Gist => rows * tuple / (USABLE * fill(90) * 0.76),
        Method::SpGist => 3.0 + rows * (tuple + 8.0) / (USABLE * fill(80) * 0.95),
        Method::Gin => gin(keys, build.table_pages),
        Method::Brin => {
            let ranges = (build.table_pages / f64::from(build.range_pages)).ceil();
            1.0 + (ranges * ROW_POINTER / USABLE).ceil() + (ranges * (2.0 * tuple - 12.0) / USABLE).ceil()
        }
    };
    Size { pages: pages.ceil().max(1.0) as u32, height: 0 }
}

fn btree(keys: &[Group], tuple: f64, deduplicates: bool, fill: f64) -> Size {
    // A build caps a tuple with its list of rows at a tenth of a page.
    const LONGEST_POSTING: f64 = 812.0;
    let leaf_bytes = |group: &Group| {
        let per_posting = ((LONGEST_POSTING - group.bytes) / ROW_POINTER).floor();
        if !deduplicates || per_posting < 2.0 {
            return group.rows() * (group.bytes + LINE_POINTER);
        }
        // A key with one row has no list; a list is padded by three bytes on average.
        let repeats = (group.copies - 1.0).clamp(0.0, 1.0);
        let tuples = (group.copies / per_posting).ceil();
        let lists = (group.copies - 1.0 + repeats) * ROW_POINTER + 3.0 * repeats * tuples;
        group.keys * (tuples * (group.bytes + LINE_POINTER) + lists)
    };
    let mut level = (keys.iter().map(leaf_bytes).sum::<f64>() / (USABLE - PAGE * (1.0 - fill) - tuple / 2.0)).ceil();
    let fan_out = (USABLE * 0.7 / tuple).max(2.0);
    let mut size = Size { pages: 1 + level as u32, height: 0 };
    while level > 1.0 {
        level = (level / fan_out).ceil();
        size = Size { pages: size.pages + level as u32, height: size.height + 1 };
    }
    size
}

fn hash(keys: &[Group], rows: f64, fill: f64) -> f64 {
    const PER_PAGE: f64 = 407.0;
    // Buckets come in powers of two up to 512, then in quarter steps between them.
    let wanted = (rows / (PAGE * fill / 20.0).floor()).max(2.0);
    let power = wanted.log2().ceil().exp2();
    let step = if power <= 512.0 { power } else { power / 8.0 };
    let buckets = (wanted / step).ceil() * step;
    let (crowded, spread): (Vec<&Group>, Vec<&Group>) = keys.iter().partition(|group| group.copies > PER_PAGE / 4.0);
    // A bucket that has not been split yet holds twice the rows of one that has.
    let unsplit = power - buckets;
    let per_unsplit = 2.0 * spread.iter().map(|group| group.rows()).sum::<f64>() / power;
    let overflow = if per_unsplit > PER_PAGE { unsplit } else { 0.0 };
    2.0 + buckets + overflow + crowded.iter().map(|group| group.rows() / PER_PAGE).sum::<f64>() * 0.9
}

fn gin(keys: &[Group], table_pages: f64) -> f64 {
    const LONGEST_INLINE_LIST: f64 = 2700.0;
    let pages = |group: &Group| {
        // Row pointers are stored as differences, seven bits to a byte, with 2,048 numbers to a table page.
        let gap = table_pages * 2048.0 / group.copies;
        let per_row =
            if gap < 2048.0 { 1.0 + gap / 2048.0 } else { 2.0 + (-16_384.0 / gap).exp() + (-2e6 / gap).exp() };
        let list = 11.0 + (group.copies - 1.0) * per_row;
        // Keys come in order, so a page keeps what a split leaves it: half, and most of one more tuple.
        let entry = |list: f64| (group.bytes + list + LINE_POINTER) / (USABLE * 0.48 + 0.8 * (group.bytes + list));
        group.keys * if list < LONGEST_INLINE_LIST { entry(list) } else { entry(0.0) + posting_tree(list) }
    };
    2.0 + keys.iter().map(pages).sum::<f64>()
}

fn posting_tree(list_bytes: f64) -> f64 {
    let leaves = (list_bytes * 1.04 / USABLE).ceil();
    if leaves > 1.0 { leaves + 1.0 } else { leaves }
}
