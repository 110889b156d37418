status IN ('sent', 'discarded', 'expired', 'unconfirmed')
