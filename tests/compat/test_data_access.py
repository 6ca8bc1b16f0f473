import torch
from torch import nn

from paft.compat import data_access


def test_each_use_of_data_is_heard_first_and_only_while_someone_listens():
    parameter, heard = nn.Parameter(torch.zeros(1)), []
    with data_access.listening(lambda used: heard.append(used.item())):
        with data_access.listening(id):
            parameter.data.add_(1)
        parameter.data = torch.tensor([5.0])
    assert parameter.data.item() == 5
    assert heard == [0, 1]
    assert "data" not in vars(nn.Parameter)
