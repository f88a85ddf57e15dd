//! A fixed table whose slots go to whatever is used most. Each worker has its own, so cores share nothing.

/// Uses that win a slot, and uses by rivals that then lose it.
const HOT: u8 = 3;

pub struct HotTable<T, const SLOTS: usize>(Box<[Slot<T>]>);

struct Slot<T> {
    /// Part of the hash, so whoever finds something in `held` must still check that it is theirs.
    owner: u32,
    heat: u8,
    held: Option<T>,
}

impl<T, const SLOTS: usize> Default for HotTable<T, SLOTS> {
    fn default() -> Self {
        Self((0..SLOTS).map(|_| Slot { owner: 0, heat: 0, held: None }).collect())
    }
}

impl<T, const SLOTS: usize> HotTable<T, SLOTS> {
    /// Counts a use, and gives the place to keep something once that is worth the while.
    #[inline]
    pub fn claim(&mut self, hash: u64) -> Option<&mut Option<T>> {
        let (slot, owner) = (&mut self.0[(hash >> 32) as usize % SLOTS], hash as u32);
        if slot.owner == owner {
            slot.heat = HOT.min(slot.heat + 1);
            return (slot.heat == HOT || slot.held.is_some()).then_some(&mut slot.held);
        }
        match slot.heat.checked_sub(1) {
            Some(heat) => slot.heat = heat,
            None => *slot = Slot { owner, heat: 1, held: None },
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_goes_to_the_busier_of_two() {
        let mut table = HotTable::<&str, 1>::default();
        assert!(table.claim(1).is_none() && table.claim(1).is_none());
        *table.claim(1).unwrap() = Some("first");
        for _ in 0..9 {
            assert!(table.claim(2).is_none());
            assert_eq!(table.claim(1), Some(&mut Some("first")));
        }
        assert_eq!((0..9).filter_map(|_| table.claim(2).copied()).next(), Some(None));
    }
}
