from adapter.paddle import nn as nn
